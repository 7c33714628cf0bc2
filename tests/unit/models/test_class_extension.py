"""Adding classes to a trained model."""

import pytest
import torch
from helpers import REPOSITORY_ROOT
from torch import nn

from plantcompress.errors import InputError
from plantcompress.models.builder import create_model
from plantcompress.models.class_extension import extend_classes
from plantcompress.models.serialization import load_model, save_model

CLASSES = ["healthy", "rust", "scab"]


def assert_extension_keeps_logits(model, directory):
    old_classes = model.metadata.classes
    save_model(extend_classes(model, ["aphids", old_classes[0], "zinc"]), directory)
    extended_model = load_model(directory)
    assert extended_model.metadata.classes == [*old_classes, "aphids", "zinc"]
    assert extended_model.metadata.layer_modes is None
    inputs = torch.randn_like(model.create_example_input(4))
    expected_logits = model.network(inputs)
    logits = extended_model.network(inputs)
    assert torch.allclose(logits[:, :-2], expected_logits, atol=1e-5)
    assert torch.equal(logits.argmax(1), expected_logits.argmax(1))


@pytest.mark.parametrize("arch", ["leafnet2-xs", "torchvision:squeezenet1_1", "efficientformerv2_s0"])
def test_extension_keeps_the_logits_of_linear_convolutional_and_distilled_heads(arch, tmp_path):
    torch.manual_seed(0)
    assert_extension_keeps_logits(create_model(arch, CLASSES, image_size=32), tmp_path)


def test_pruned_and_quantized_model_is_extended(tmp_path):
    models = [
        load_model(file.parent) for file in (REPOSITORY_ROOT / "tests/stored").rglob("model.safetensors")
    ]
    model = next(model for model in models if model.metadata.shapes and model.metadata.layer_modes)
    assert_extension_keeps_logits(model, tmp_path)


def test_model_with_every_class_is_returned_unchanged():
    model = create_model("leafnet2-xs", CLASSES, image_size=32)
    assert extend_classes(model, CLASSES[:2]) is model


def test_head_followed_by_a_per_class_layer_is_rejected():
    model = create_model("leafnet2-xs", CLASSES, image_size=32)
    model = model.update(nn.Sequential(model.network, nn.BatchNorm1d(len(CLASSES))))
    with pytest.raises(InputError, match="aphids"):
        extend_classes(model, ["aphids"])
