"""YAML parsing with source locations, and validation against a spec."""

import pytest

from plantcompress.errors import InputError
from plantcompress.recipe.schema import CheckSpec, PruneSpec, RecipeSpec
from plantcompress.recipe.yaml_parser import (
    MAX_FILE_BYTES,
    attach_location,
    parse_yaml,
    read_yaml,
    validate_spec,
)


def parse_recipe(text):
    return parse_yaml(text, "recipe.yaml", with_line_numbers=True)


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ("0x10", 16),
        ("1e-3", 0.001),
        ("&anchor true", True),
        ("null", None),
        ("no", "no"),
        ("2024-01-31", "2024-01-31"),
    ],
)
def test_scalars_become_builtin_types(text, expected_value):
    value = parse_recipe(f"key: {text}")["key"]
    assert value == expected_value
    assert type(value) is type(expected_value)


def test_location_is_the_line_of_the_deepest_existing_key():
    document = parse_recipe("seed: 1\ndata:\n  path: leaves\n  image_size: 32\n")
    assert document.get_location() == "recipe.yaml:1"
    assert document.get_location("data") == "recipe.yaml:2"
    assert document.get_location("data", "image_size") == "recipe.yaml:4"
    assert document.get_location("data", "missing") == "recipe.yaml:3"


def test_yaml_merge_key_has_the_location_of_its_mapping():
    document = parse_recipe("base: &base {epochs: 1}\nstage:\n  <<: *base\n  lr: 0.1\n")
    assert document["stage"] == {"epochs": 1, "lr": 0.1}
    assert document.get_location("stage", "epochs") == "recipe.yaml:3"


def test_merge_keeps_the_location_of_each_value():
    defaults = attach_location({"epochs": 1, "lr": 0.1}, "defaults")
    merged = defaults.merge(attach_location({"epochs": 2}, "stage"))
    assert merged == {"epochs": 2, "lr": 0.1}
    assert merged.key_locations == {"epochs": "stage", "lr": "defaults"}
    assert defaults["epochs"] == 1


@pytest.mark.parametrize(
    "text", ["seed: 1\nseed: 2\n", "data:\n\tpath: leaves\n"], ids=["duplicate_key", "tab"]
)
def test_syntax_error_names_its_line(text):
    with pytest.raises(InputError, match=r"^recipe\.yaml:2:"):
        parse_recipe(text)


def test_tagged_scalar_is_rejected():
    with pytest.raises(InputError, match="!include"):
        parse_recipe("data: !include other.yaml")


def test_alias_expansion_is_limited():
    lines = ["level0: &level0 [0]"]
    for level in range(1, 7):
        aliases = ", ".join([f"*level{level - 1}"] * 10)
        lines.append(f"level{level}: &level{level} [{aliases}]")
    with pytest.raises(InputError):
        parse_recipe("\n".join(lines))


def test_oversized_file_is_rejected(tmp_path):
    file = tmp_path / "large.yaml"
    file.write_text("#" * (MAX_FILE_BYTES + 1))
    with pytest.raises(InputError, match=r"large\.yaml"):
        read_yaml(file)


@pytest.mark.parametrize(
    ("spec_type", "text", "expected_pattern"),
    [
        (RecipeSpec, "seed: -1\ndata: {imagesize: 32}", ':2:.*"imagesize".*"image_size"'),
        (RecipeSpec, "data:\n  extra_tests:\n    field: {path: a, classmap: b}", ':3:.*"class_map"'),
        (RecipeSpec, "data:\n  extra_tests:\n    field: {}", r":3:.*data\.extra_tests\.field\.path"),
        (PruneSpec, "steps: 1\nimportance: tailor", ':2:.*"importance".*"taylor"'),
        (PruneSpec, "steps: 1\nepochs: true", ':2:.*"epochs"'),
        (PruneSpec, "ratio: 0.5\nmax_params: 10", ":1:.*ratio.*max_params"),
        (CheckSpec, "max_size: '100,000'", ':1:.*"max_size"'),
    ],
)
def test_validation_error_names_its_line_and_key(spec_type, text, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        validate_spec(spec_type, parse_recipe(text), "the recipe")


@pytest.mark.parametrize(("text", "expected_bytes"), [("100KB", 100_000), ("1.5m", 1_500_000), ("2Ki", 2048)])
def test_size_is_parsed_to_bytes(text, expected_bytes):
    assert validate_spec(CheckSpec, parse_recipe(f"max_size: {text}"), "the check").max_size == expected_bytes
