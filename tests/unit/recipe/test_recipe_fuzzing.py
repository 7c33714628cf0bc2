"""Seeded property tests: a recipe either resolves and survives saving, or raises `InputError`."""

import json
import random
from contextlib import suppress

import pytest

from plantcompress.errors import InputError
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import plan_recipe
from plantcompress.pipeline.saved_recipe import render_resolved_recipe
from plantcompress.recipe.loader import load_recipe, parse_overrides
from plantcompress.recipe.schema import CheckSpec, DataSpec, RecipeSpec, get_spec_fields
from plantcompress.recipe.stage_table import STAGES

CASE_COUNT = 150
TRAIN_COUNT = 500
VALID_RECIPE = """name: leaves
data: {path: synthetic, image_size: 32, extra_tests: {field: {path: field}}}
defaults: {epochs: 2}
stages:
  - load: {arch: leafnet, weights: a.pth}
  - train: {arch: leafnet, sweep: {lr: [0.1, 0.2]}}
  - distill: {arch: leafnet, control: true}
  - prune: {max_size: 100KB}
  - quantize: {method: qat}
check: {min_accuracy: 0.5}
"""
NUMBERS = [0, 1, -1, 2, 32, 0.5, 1e-320, 1e308, 10**400, float("nan"), float("inf")]
STRINGS = [
    "",
    " ",
    "auto",
    "train",
    "leafnet",
    "1%",
    "9" * 400 + "KB",
    "~nobody",
    "a\0b",
    "\ud800",
    "é" * 300,
]
YAML_FRAGMENTS = [
    *(bytes([character]) for character in b"[]{}:,-?#|>'\"\t\n\0\xff"),
    *[b"&a ", b"*a ", b"<<: ", b"? [a]: ", b"? {a: [b]}: ", b"\n---\n", b"%YAML 1.9\n---\n", b"0x", b"0o_"],
    *[b"!!binary ", b"!!set ", b"!!omap ", b"!!bool ", b"!!int ", b"!!float ", b"!!timestamp ", b"!a "],
    *[b"2024-13-45", b".nan", b"[" * 50],
]


def generate_value(rng, keys, depth=0):
    """Return a scalar, a list, or a mapping of some of `keys`."""
    kind = rng.choice(["scalar", "scalar", "scalar", "list", "mapping"]) if depth < 2 else "scalar"
    if kind == "scalar":
        return rng.choice([None, True, *NUMBERS, *STRINGS])
    items = [generate_value(rng, keys, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == "list" else {rng.choice(keys): item for item in items}


def generate_assignment(rng):
    """Return a `--set` argument that gives an arbitrary value to a real key."""
    specs = {kind: entry.spec for kind, entry in STAGES.items() if kind in VALID_RECIPE}
    specs |= {"data": DataSpec, "check": CheckSpec, "defaults": STAGES["distill"].spec, "": RecipeSpec}
    section = rng.choice(list(specs))
    keys = list(get_spec_fields(specs[section]))
    return f"{section}.{rng.choice(keys)}={json.dumps(generate_value(rng, keys))}"


def mutate_text(rng):
    content = VALID_RECIPE.encode()
    for _ in range(rng.randint(1, 2)):
        start = rng.choice([0, *(index + 1 for index, byte in enumerate(content) if byte in b" {\n")])
        content = content[:start] + rng.choice(YAML_FRAGMENTS) + content[start + rng.choice([0, 0, 1, 8]) :]
    return content


def resolve_file(file, assignments=()):
    """Return the configs of the recipe in `file` by model name, and the text of its saved recipe."""
    recipe = load_recipe([file], overrides=parse_overrides(assignments))
    nodes = plan_recipe(recipe)
    configs = {node.name: resolve_config(node, recipe.spec, TRAIN_COUNT) for node in nodes}
    return configs, render_resolved_recipe(recipe, nodes, configs, file.parent)


@pytest.mark.filterwarnings("ignore")  # ruamel.yaml warns about some malformed documents.
@pytest.mark.parametrize("mutated_part", ["text", "value"])
def test_recipe_resolves_or_raises_input_error(tmp_path, mutated_part):
    rng = random.Random(0)
    file = tmp_path / "recipe.yaml"
    accepted_count = 0
    for _ in range(CASE_COUNT):
        content = mutate_text(rng) if mutated_part == "text" else VALID_RECIPE.encode()
        assignments = [generate_assignment(rng)] if mutated_part == "value" else []
        file.write_bytes(content)
        configs = None
        with suppress(InputError):
            configs, saved_text = resolve_file(file, assignments)
        if configs is not None:
            accepted_count += 1
            file.write_text(saved_text, "utf-8")
            saved_configs, _ = resolve_file(file)
            assert saved_configs == configs, (content, assignments)
    assert 0 < accepted_count < CASE_COUNT


def test_numeric_path_is_relative_to_the_recipe(tmp_path):
    file = tmp_path / "recipe.yaml"
    file.write_text(VALID_RECIPE.replace("synthetic", "2024"))
    assert load_recipe([file]).spec.data.path == str(tmp_path / "2024")


def test_override_cannot_rename_a_stage():
    with pytest.raises(InputError, match=r"--set teacher\.name"):
        load_recipe(["quickstart"], overrides={"teacher.name": "other"})
