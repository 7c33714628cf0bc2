"""Expanding recipes into graphs, and rejecting invalid recipes before any stage runs."""

import re

import pytest
from helpers import write_recipe
from hypothesis import given, settings
from hypothesis import strategies as st

from plantcompress.pipeline.graph import MAX_MODEL_COUNT, plan_recipe, select_required_nodes
from plantcompress.recipe.loader import join_recipes, load_recipe
from plantcompress.recipe.schema import NAME_PATTERN
from plantcompress.recipe.yaml_parser import MAX_FILE_BYTES, attach_location

SWEEP_RECIPE = """
stages:
  - train: {name: teacher, sweep: {arch: [deepcnn, diseasedcnn]}}
  - distill: {name: student, arch: leafnet, control: true, sweep: {temperature: [2, 4]}}
  - prune: {name: pruned, teacher: teacher, sweep: [{ratio: 0.25, epochs: 1}, {ratio: 0.5, epochs: 2}]}
  - quantize: {name: int8}
"""


@pytest.fixture
def plan_nodes(tmp_path):
    """A function that plans the text of a recipe and returns its nodes by name."""

    def plan_text(text, overrides=None, only=None):
        recipe = load_recipe([write_recipe(tmp_path, text)], overrides=overrides or {})
        return {node.name: node for node in select_required_nodes(plan_recipe(recipe), only)}

    return plan_text


def test_later_stages_follow_each_branch_and_share_one_control(plan_nodes):
    nodes = plan_nodes(SWEEP_RECIPE)
    assert len(nodes) == 2 + 4 + 1 + 8 + 8
    assert [name for name, node in nodes.items() if node.is_control] == ["student--control"]
    name = "pruned--arch-diseasedcnn--temperature-4--ratio-0.5--epochs-2"
    assert nodes[name].summarize() == {
        "name": name,
        "stage": "prune",
        "parent": "student--arch-diseasedcnn--temperature-4",
        "teacher": "teacher--arch-diseasedcnn",
    }


def test_override_replaces_a_sweep_and_only_selects_the_dependencies(plan_nodes):
    overrides = {"teacher.arch": "deepcnn", "student.temperature": 3}
    nodes = plan_nodes(SWEEP_RECIPE, overrides=overrides, only="student")
    assert list(nodes) == ["teacher", "student", "student--control"]


def test_teacher_can_be_swept(plan_nodes):
    nodes = plan_nodes("""
    stages:
      - train: {name: a, arch: leafnet}
      - train: {name: b, arch: leafnet}
      - distill: {arch: leafnet, control: true, sweep: {teacher: [a, b]}}
    """)
    teachers = {name: node.summarize()["teacher"] for name, node in nodes.items() if node.kind == "distill"}
    assert teachers == {"distill--teacher-a": "a", "distill--control": None, "distill--teacher-b": "b"}


def test_quantize_has_a_teacher_only_for_qat(plan_nodes):
    nodes = plan_nodes("stages: [{train: {arch: leafnet}}, {quantize: {sweep: {method: [ptq, qat]}}}]")
    assert nodes["quantize--method-ptq"].teacher is None
    assert nodes["quantize--method-qat"].teacher is nodes["train"]


def test_joined_recipes_use_the_data_seed_and_defaults_of_the_first(tmp_path):
    first_text = "seed: 3\ndata: {path: a}\ndefaults: {epochs: 2}\nstages: [{train: {arch: leafnet}}]"
    second_text = "seed: 4\ndata: {path: b}\nstages: [{prune: {epochs: 5}}, quantize]"
    recipe = load_recipe([write_recipe(tmp_path, first_text), write_recipe(tmp_path, second_text, "b.yaml")])
    assert recipe.spec.seed == 3
    assert recipe.spec.data.path == str(tmp_path / "a")
    epochs = [(node.name, node.spec.epochs) for node in plan_recipe(recipe)]
    assert epochs == [("train", 2), ("prune", 5), ("quantize", 2)]


def test_recipe_accepts_bom_crlf_exponents_and_size_units(tmp_path):
    text = "stages:\r\n  - train: {arch: leafnet, lr: 1e-4}\r\ncheck: {max_size: 100 kb}\r\n"
    file = tmp_path / "recipe.yaml"
    file.write_bytes(text.encode("utf-8-sig"))
    recipe = load_recipe([file])
    assert plan_recipe(recipe)[0].spec.lr == 0.0001
    assert recipe.spec.check.max_size == 100_000
    assert load_recipe([file], overrides={"check.max_size": "2KiB"}).spec.check.max_size == 2048


@pytest.mark.parametrize(
    ("stage_line", "expected_names"),
    [
        ("- prune: {name: pruned, ratoi: 0.5}", ["pruned", "ratoi", "ratio"]),
        ("- prune: {sweep: {ratoi: [0.5]}}", ["ratoi", "ratio"]),
        ("- prune: {ratio: 25}", ["ratio", "0.25"]),
        ("- prune: {from: teachr}", ["teachr", "teacher"]),
        ("- prune: {ratio: 0.1, ratio: 0.2}", ["ratio"]),
        ("- prune: {ratio: 0.1, max_params: 9}", ["ratio", "max_params"]),
        ("- prune: {sweep: {ratio: [0.5, 0.5]}}", ["prune--ratio-0.5"]),
        ("- prune: {sweep: {ratio: []}}", ["sweep"]),
        ("- prune: {sweep: {name: [a, b]}}", ["name"]),
        ("- prune: {name: ../up}", ["name", "../up"]),
        ("- prune: {name: teacher}", ["name", "teacher"]),
        ("- prune: {epochs: true}", ["epochs"]),
        ("- quantise: {}", ["quantise", "quantize"]),
        ("- quantize: {method: qta}", ["qta", "qat"]),
        ("- distill: {arch: resnet81}", ["resnet81", "resnet18"]),
        ("- distill: {}", ["arch"]),
        ("- distill: {arch: dinov2-s, width: 2}", ["width", "leafnet"]),
        ("- distill: {arch: leafnet, pretrained: true}", ["pretrained"]),
        ("- train: {from: teacher, weights: a.pth}", ["from", "weights"]),
        ("- load: {arch: leafnet}", ["weights"]),
        pytest.param(
            f"- prune: {{sweep: {{epochs: {list(range(99))}, seed: {list(range(99))}}}}}",
            [f"{MAX_MODEL_COUNT:,}"],
            id="too-many-models",
        ),
    ],
)
def test_invalid_stage_is_reported_with_its_line_before_any_output(
    run_cli, tmp_path, stage_line, expected_names
):
    file = write_recipe(tmp_path, f"stages:\n- train: {{name: teacher, arch: leafnet}}\n{stage_line}\n")
    error = run_cli("run", file, "--out", tmp_path / "out").get_input_error()
    location = f"{file}:3: "
    assert error.startswith(location)
    assert error.count("\n") == 1
    for name in expected_names:
        assert name in error.removeprefix(location)
    assert not (tmp_path / "out").exists()


def test_yaml_tag_is_rejected_and_not_executed(run_cli, tmp_path):
    file = write_recipe(tmp_path, f"stages: !!python/object/apply:os.mkdir [{tmp_path / 'created'}]")
    assert str(file) in run_cli("run", file).get_input_error()
    assert not (tmp_path / "created").exists()


def test_exponential_alias_expansion_is_rejected(run_cli, tmp_path):
    lines = ["a0: &a0 [1]"]
    for depth in range(12):
        aliases = ", ".join([f"*a{depth}"] * 9)
        lines.append(f"a{depth + 1}: &a{depth + 1} [{aliases}]")
    file = write_recipe(tmp_path, "\n".join(lines))
    assert "50,000" in run_cli("run", file).get_input_error()


def test_oversized_recipe_file_is_rejected(run_cli, tmp_path):
    file = write_recipe(tmp_path, "#" * (MAX_FILE_BYTES + 1))
    assert f"{MAX_FILE_BYTES:,}" in run_cli("run", file).get_input_error()


PRINTABLE_CHARACTERS = st.characters(codec="utf-8", exclude_categories=["Cc", "Cn", "Zl", "Zp"])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.text(PRINTABLE_CHARACTERS, min_size=1, max_size=300))
def test_any_swept_value_gives_a_valid_directory_name(value):
    document = attach_location({"name": "x", "stages": [{"load": {"sweep": {"weights": [value]}}}]}, "test")
    (node,) = plan_recipe(join_recipes([document], data=None, overrides={}))
    assert re.fullmatch(NAME_PATTERN, node.name)
    assert len(node.name.encode()) < 255
