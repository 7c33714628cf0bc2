"""Converting specs to configs, and the cache key and saved recipe that are derived from them."""

import sys
from types import SimpleNamespace

import pytest
from helpers import write_recipe
from ruamel.yaml import YAML

from plantcompress.errors import InputError
from plantcompress.formats.model_metadata import ModelMetadata
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.registry import get_architecture
from plantcompress.pipeline import device_type
from plantcompress.pipeline.builder import compute_model_key
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import plan_recipe
from plantcompress.pipeline.saved_recipe import render_resolved_recipe
from plantcompress.recipe.config import flatten_config
from plantcompress.recipe.loader import load_recipe
from plantcompress.recipe.schema import get_spec_fields

TRAIN_COUNT = 2000
GRAPH_KEYS = {"name", "sweep", "from", "teacher", "control", "allow_collapse"}


def resolve_recipe(directory, text):
    """Return the recipe, and its nodes and their configs by name."""
    recipe = load_recipe([write_recipe(directory, text)])
    nodes = {node.name: node for node in plan_recipe(recipe)}
    configs = {name: resolve_config(node, recipe.spec, TRAIN_COUNT) for name, node in nodes.items()}
    return SimpleNamespace(recipe=recipe, nodes=nodes, configs=configs)


def compute_keys(resolved):
    """Return the cache key of each node, ignoring its dependencies."""
    dataset = SimpleNamespace(cache_key="data", unlabeled=None, negatives=None)
    return {
        name: compute_model_key(node, resolved.configs[name], dataset, parent=None, teacher=None)
        for name, node in resolved.nodes.items()
    }


def test_every_recipe_key_reaches_the_config(tmp_path):
    text = """
    defaults:
      {width: 1, weights: a.pth, max_size: 1MB, max_ram: 1MB, max_seconds: 1, resize: 40, center_crop: 32}
    stages:
      - load: {arch: leafnet, factory: 'a.py:create', classes: [a], mean: [0, 0, 0], std: [1, 1, 1]}
      - train: {arch: leafnet}
      - distill: {arch: leafnet}
      - prune: {max_gflops: 1, max_params: 1, round_to: 8, max_drop: 0.1}
      - quantize: {method: qat}
    """
    resolved = resolve_recipe(tmp_path, text)
    for name, node in resolved.nodes.items():
        missing_keys = set(get_spec_fields(type(node.spec))) - set(flatten_config(resolved.configs[name]))
        assert missing_keys - GRAPH_KEYS == ({"ratio"} if name == "prune" else set())


def test_explicit_zeros_are_not_replaced_by_defaults(tmp_path):
    text = """
    seed: 7
    stages:
      - train: {arch: leafnet}
      - distill: {arch: leafnet, epochs: 0, seed: 0, feature_weight: 0}
      - prune: {ratio: 0}
    """
    configs = resolve_recipe(tmp_path, text).configs
    assert configs["train"].seed == 7
    assert configs["distill"].seed == 0
    assert configs["distill"].training.epochs == 0
    assert configs["distill"].training.distillation.feature_weight == 0
    assert configs["prune"].ratio == 0


def test_training_defaults_depend_on_the_initialization(tmp_path):
    text = """
    stages:
      - train: {name: scratch, arch: dinov2-s, pretrained: false}
      - train: {name: tuned, arch: dinov2-s}
      - train: {name: probe, arch: dinov2-s, freeze: encoder}
    """
    configs = resolve_recipe(tmp_path, text).configs
    assert configs["scratch"].training.optimizer == "muon"
    assert configs["scratch"].training.epochs > configs["tuned"].training.epochs
    assert configs["tuned"].pretrained is True
    assert configs["tuned"].training.optimizer == "adamw"
    assert configs["tuned"].training.lr == get_architecture("dinov2-s").fine_tuning_lr
    assert configs["probe"].training.augment == "none"


def test_only_fine_tuning_of_pretrained_leafnet2_gets_the_transfer_defaults(tmp_path):
    text = """
    stages:
      - pretrain: {arch: leafnet2-s}
      - train: {name: scratch, arch: leafnet2-s, pretrained: false}
      - train: {name: imagenet, arch: dinov2-s}
      - train: {name: tuned, arch: leafnet2-s}
      - distill: {arch: leafnet2-s}
      - prune: {}
      - load: {arch: leafnet2-s, weights: deployed.safetensors}
      - train: {name: update, from: load}
    """
    (tmp_path / "deployed.safetensors").touch()
    configs = resolve_recipe(tmp_path, text).configs
    for name in configs.keys() - {"load"}:
        training = configs[name].training
        expected = ("transfer", 0.2) if name in ("tuned", "distill") else ("standard", 0.05)
        assert (training.augment, training.weight_decay) == expected, name
    assert configs["distill"].training.distillation.views == 1


def test_later_stages_inherit_the_image_size_and_only_qat_trains(tmp_path):
    text = "stages: [{train: {arch: leafnet, image_size: 48}}, {quantize: {sweep: {method: [ptq, qat]}}}]"
    configs = resolve_recipe(tmp_path, text).configs
    assert {config.image_size for config in configs.values()} == {48}
    assert configs["quantize--method-ptq"].qat is None
    assert configs["quantize--method-qat"].qat.lr < configs["train"].training.lr


def test_arch_that_differs_from_the_parents_is_rejected(tmp_path):
    text = "stages: [{train: {name: a, arch: leafnet}}, {train: {from: a, arch: deepcnn}}]"
    with pytest.raises(InputError, match="deepcnn"):
        resolve_recipe(tmp_path, text)


def test_cache_key_depends_on_the_config_and_not_on_the_name(tmp_path):
    text = """
    defaults: {arch: leafnet}
    stages:
      - train: {name: teacher}
      - distill: {name: student, control: true}
      - train: {name: other-lr, lr: 0.5}
    """
    keys = compute_keys(resolve_recipe(tmp_path, text))
    assert keys["student--control"] == keys["teacher"]
    assert len({keys["teacher"], keys["student"], keys["other-lr"]}) == 3


def test_cache_key_depends_on_the_content_of_weights_and_not_on_their_path(tmp_path):
    for name, content in {"a": "first", "b": "first", "c": "second"}.items():
        (tmp_path / name).write_text(content)
    text = "stages: [{load: {arch: leafnet, sweep: {weights: [a, b, c]}}}]"
    original_key, copy_key, other_key = compute_keys(resolve_recipe(tmp_path, text)).values()
    assert original_key == copy_key
    assert original_key != other_key


def test_saved_recipe_resolves_to_the_same_configs(tmp_path):
    text = """
    seed: 5
    stages:
      - train: {arch: leafnet, sweep: {optimizer: [muon, sgd]}}
      - distill: {arch: leafnet, control: true}
      - prune: {max_size: 100KB}
      - quantize: {sweep: {method: [ptq, qat]}}
    """
    resolved = resolve_recipe(tmp_path, text)
    nodes = list(resolved.nodes.values())
    saved_text = render_resolved_recipe(resolved.recipe, nodes, resolved.configs, tmp_path)
    assert resolve_recipe(tmp_path, saved_text).configs == resolved.configs

    train_values = YAML().load(saved_text)["stages"][0]["train"]
    assert train_values["epochs"] == resolved.configs["train--optimizer-sgd"].training.epochs
    # `optimizer` is swept, `lr` differs between the branches, and the others repeat the top level.
    assert not {"optimizer", "lr", "seed", "image_size"} & set(train_values)


@pytest.mark.parametrize(
    ("budget", "is_target_specific"),
    [("max_size: 50KB", True), ("max_ram: 50KB", True), ("ratio: 0.5", False)],
)
def test_target_changes_a_pruned_model_only_through_its_budgets(tmp_path, budget, is_target_specific):
    stages = f"stages: [{{train: {{arch: leafnet}}}}, {{prune: {{{budget}}}}}, quantize]"
    onnx_keys = compute_keys(resolve_recipe(tmp_path, stages))
    resolved = resolve_recipe(tmp_path, f"target: c\n{stages}")

    assert resolved.configs["quantize"].target == "c"
    assert (resolved.configs["prune"].target == "c") is is_target_specific
    assert (compute_keys(resolved)["prune"] != onnx_keys["prune"]) is is_target_specific


@pytest.mark.parametrize("arch", ["leafnet", "leafnet2-s", "resnet18"])
def test_updating_a_loaded_model_takes_a_fraction_of_the_epochs(tmp_path, arch):
    text = f"""
    stages:
      - train: {{name: first, arch: {arch}}}
      - load: {{arch: {arch}, weights: a.pth}}
      - train: {{name: updated, from: load}}
    """
    configs = resolve_recipe(tmp_path, text).configs
    assert 2 <= configs["updated"].training.epochs <= configs["first"].training.epochs / 3


def test_trained_parent_gets_fine_tuning_defaults(tmp_path):
    text = """
    stages:
      - train: {name: scratch, arch: leafnet}
      - load: {arch: leafnet, weights: a.pth}
      - train: {name: tuned, from: load}
    """
    configs = resolve_recipe(tmp_path, text).configs
    assert configs["tuned"].training.lr <= configs["scratch"].training.lr / 2
    assert configs["tuned"].training.epochs <= configs["scratch"].training.epochs / 3


@pytest.mark.parametrize(
    ("initialization", "expected_optimizer"), [("random", "muon"), ("pretrained", "adamw"), (None, "adamw")]
)
def test_recorded_initialization_selects_the_optimizer(tmp_path, initialization, expected_optimizer):
    metadata = ModelMetadata(
        arch="dinov2-s",
        image_size=56,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        classes=["a", "b"],
        initialization=initialization,
    )
    ModelDirectory(tmp_path).write_metadata(metadata)
    configs = resolve_recipe(tmp_path, "stages: [{load: {weights: .}}, prune]").configs
    assert configs["prune"].training.optimizer == expected_optimizer


@pytest.mark.parametrize(
    ("values", "key"),
    [("epochs: 3", "epochs"), ("method: ptq, teacher: train", "teacher"), ("sweep: {lr: [1, 2]}", "lr")],
)
def test_training_key_of_post_training_quantization_is_rejected(tmp_path, values, key):
    with pytest.raises(InputError, match=f"recipe.yaml:3: .*`{key}`"):
        resolve_recipe(tmp_path, f"stages:\n- train: {{arch: leafnet}}\n- quantize: {{{values}}}")


@pytest.mark.parametrize("values", ["seed: 1, balance: none", "lr: 0.1, sweep: {method: [ptq, qat]}"])
def test_training_keys_from_defaults_or_for_a_qat_branch_survive_saving(tmp_path, values):
    text = f"defaults: {{epochs: 2}}\nstages: [{{train: {{arch: leafnet}}}}, {{quantize: {{{values}}}}}]"
    resolved = resolve_recipe(tmp_path, text)
    saved_text = render_resolved_recipe(
        resolved.recipe, list(resolved.nodes.values()), resolved.configs, tmp_path
    )
    assert resolve_recipe(tmp_path, saved_text).configs == resolved.configs


@pytest.mark.usefixtures("isolated_cache")
def test_cache_key_has_the_resolved_device(tmp_path, monkeypatch):
    text = "stages: [{train: {arch: leafnet, sweep: {device: [auto, cpu, 'cuda:1']}}}]"
    resolved = resolve_recipe(tmp_path, text)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(device_type, "_query_device_type", lambda: "cpu")
    auto_key, cpu_key, cuda_key = compute_keys(resolved).values()
    assert auto_key == cpu_key != cuda_key

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(device_type, "_query_device_type", lambda: "cuda")
    assert compute_keys(resolved)["train--device-auto"] == cuda_key

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(device_type, "_query_device_type", pytest.fail)
    assert compute_keys(resolved)["train--device-auto"] == cuda_key


@pytest.mark.parametrize(
    ("stages", "expected_freeze"),
    [
        ("[train: {name: last, arch: leafnet2-s}]", "stem"),
        ("[train: {name: last, arch: leafnet2-s, freeze: none}]", "none"),
        ("[train: {name: last, arch: leafnet2-s, pretrained: false}]", "none"),
        ("[train: {name: last, arch: leafnet2-s, image_size: 96}]", "none"),
        ("[train: {name: last, arch: leafnet}]", "none"),
        ("[train: {arch: leafnet2-s}, prune: {epochs: 0}, train: {name: last, from: prune}]", "none"),
    ],
)
def test_only_an_intact_pretrained_stem_is_frozen_by_default(tmp_path, stages, expected_freeze):
    resolved = resolve_recipe(tmp_path, f"data: {{image_size: 128}}\nstages: {stages}")
    assert resolved.configs["last"].freeze == expected_freeze


def test_freezing_the_stem_of_another_architecture_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="freeze: stem"):
        resolve_recipe(tmp_path, "stages: [train: {arch: leafnet, freeze: stem}]")
