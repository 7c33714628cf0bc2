"""transformers classifiers and encoders, on tiny configs with random weights."""

import json
from types import SimpleNamespace

import pytest
import timm
import torch

from plantcompress.errors import InputError
from plantcompress.models.builder import create_model
from plantcompress.models.checkpoint_file import read_checkpoint
from plantcompress.models.checkpoints import load_weights
from plantcompress.models.importing import (
    create_initial_model,
    create_source_model,
    load_checkpoint,
    resolve_weights_source,
)
from plantcompress.models.model import Model, count_parameters
from plantcompress.models.serialization import load_model, save_model
from plantcompress.models.weight_sources import list_source_files
from plantcompress.pruning.pruner import StructuredPruner
from plantcompress.quantization.graph import find_layers, trace_model

transformers = pytest.importorskip("transformers")

CLASSES = ["scab", "healthy", "rust"]
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VIT_VALUES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
CONFIG_VALUES = {
    "vit": VIT_VALUES | {"intermediate_size": 128},
    "dinov2": VIT_VALUES,
    "resnet": {"embedding_size": 32, "hidden_sizes": [32, 32], "depths": [1, 1], "layer_type": "basic"},
}


def save_network(model_type, directory, auto_type="AutoModelForImageClassification", **save_options):
    torch.manual_seed(0)
    values = CONFIG_VALUES[model_type] | {"id2label": dict(enumerate(CLASSES))}
    network = getattr(transformers, auto_type).from_config(
        transformers.AutoConfig.for_model(model_type, **values)
    )
    network.save_pretrained(directory, **save_options)
    return network.eval()


def load_directory(directory) -> Model:
    source = resolve_weights_source(None, str(directory))
    model = create_source_model(source, source.transformers.list_labels(), 32, None)
    return load_checkpoint(model, read_checkpoint(source.path))


@pytest.mark.parametrize("model_type", ["vit", "resnet"])
def test_sharded_classifier_loads_prunes_reopens_and_traces(model_type, tmp_path):
    network = save_network(model_type, tmp_path / "saved", max_shard_size="30KB")
    assert len(list_source_files(tmp_path / "saved")) > 2
    model = load_directory(tmp_path / "saved")
    assert model.metadata.classes == CLASSES
    torch.testing.assert_close(model.network(IMAGES), network(IMAGES).logits)

    config = SimpleNamespace(importance="taylor", scope="layer", round_to=None)
    pruned_model = StructuredPruner(model, config, [(IMAGES, torch.tensor([0, 1]))]).prune_to_ratio(0.5)
    assert count_parameters(pruned_model) < 0.75 * count_parameters(model)
    save_model(pruned_model, tmp_path)
    reopened_model = load_model(tmp_path)
    torch.testing.assert_close(reopened_model.network(IMAGES), pruned_model.network(IMAGES))
    assert len(find_layers(trace_model(reopened_model))) >= 6


def test_encoder_gets_a_new_head_at_another_image_size(tmp_path):
    encoder = save_network("dinov2", tmp_path, auto_type="AutoModel")
    config = SimpleNamespace(
        arch="transformers:dinov2", weights=str(tmp_path), image_size=48, width=None, pretrained=True
    )
    model = create_initial_model(config, ["a", "b"])
    torch.testing.assert_close(model.network.dinov2.state_dict(), encoder.state_dict())
    assert model.network(torch.zeros(1, 3, 48, 48)).shape == (1, 2)
    with pytest.raises(InputError, match="classifier"):
        load_directory(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "timm_name"), [("dinov2", "vit_small_patch14_dinov2"), ("vit", "vit_small_patch16_224")]
)
def test_saved_vit_loads_into_its_timm_architecture(model_type, timm_name, tmp_path):
    encoder = save_network(model_type, tmp_path, auto_type="AutoModel")
    network = timm.create_model(
        timm_name, embed_dim=32, depth=1, num_heads=4, img_size=32, patch_size=8
    ).eval()
    load_weights(network, tmp_path / "model.safetensors", new_head="head")
    expected_features = encoder(IMAGES).last_hidden_state
    torch.testing.assert_close(network.forward_features(IMAGES), expected_features, atol=1e-2, rtol=1e-2)


def test_processor_gives_the_normalization_size_and_crop(tmp_path):
    save_network("resnet", tmp_path)
    processor = {"image_mean": [0.1] * 3, "image_std": [0.2] * 3, "do_center_crop": True}
    processor |= {"size": {"shortest_edge": 64}, "crop_size": {"height": 48, "width": 48}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoint = resolve_weights_source(None, str(tmp_path / "model.safetensors")).transformers
    assert (checkpoint.image_size, checkpoint.crop_fraction) == (48, 0.75)
    assert load_directory(tmp_path).metadata.std == (0.2, 0.2, 0.2)


def test_config_cannot_select_code_to_download():
    config = {
        "model_type": "vit",
        **VIT_VALUES,
        "auto_map": {"AutoConfig": "a.B"},
        "attn_implementation": "a/b",
    }
    network = create_model("transformers:vit", CLASSES, 32, transformers_config=config).network
    assert type(network) is transformers.ViTForImageClassification
    assert network.config._attn_implementation == "eager"
    with pytest.raises(InputError, match="model_type"):
        create_model("transformers:custom", CLASSES, 32, transformers_config={"model_type": "custom"})
