"""Architecture lookup, and model creation from a registry entry."""

import pkgutil
from dataclasses import replace

import pytest
import timm
import torch

from plantcompress.errors import InputError
from plantcompress.models import registry
from plantcompress.models.builder import create_model, create_reference_model, validate_forward_pass
from plantcompress.models.model import NormalizedInputModule, count_parameters
from plantcompress.models.registry import BUILTIN_ARCHITECTURES, find_architecture, get_architecture

CLASSES = ["blight", "healthy", "rust"]


def test_every_builtin_entry_names_an_existing_builder():
    for entry in BUILTIN_ARCHITECTURES.values():
        assert callable(pkgutil.resolve_name(f"{registry.BUILDER_PACKAGE}.{entry.builder}"))


def test_builtin_lookup_does_not_load_library_entries(monkeypatch):
    monkeypatch.setattr(registry, "_load_library_entries", lambda: pytest.fail("library entries loaded"))
    assert get_architecture("leafnet").accepts_width
    assert get_architecture("dinov2-s").has_weights
    assert registry.list_width_architectures() == ["leafnet", "diseasedcnn-lite", "deepcnn"]


def test_builtin_entries_agree_with_timm_metadata():
    for entry in BUILTIN_ARCHITECTURES.values():
        if entry.foundation_weights is not None:
            assert entry.family == get_architecture(entry.foundation_weights.timm_name).family
    encoder_entry = get_architecture("resnet50.a1_in1k")
    assert get_architecture("diseasedcnn").licence == encoder_entry.licence
    assert get_architecture("diseasedcnn").normalization == encoder_entry.normalization


@pytest.mark.parametrize(
    ("arch", "is_convolutional", "fine_tuning_lr"),
    [
        ("leafnet", True, 1e-3),
        ("diseasedcnn", True, 8e-4),
        ("torchvision:resnet18", True, 8e-4),
        ("mobilenetv3_small_050", True, 3e-4),
        ("convnext_atto", False, 1e-4),
        ("bioclip-2", False, 4e-5),
        ("dinov3-vit-s", False, 4e-5 / 3),
        ("mixer_s16_224", False, 3e-4),
    ],
)
def test_training_defaults_follow_the_family(arch, is_convolutional, fine_tuning_lr):
    entry = get_architecture(arch)
    assert entry.is_convolutional == is_convolutional
    assert entry.fine_tuning_lr == fine_tuning_lr


def test_unknown_architecture_is_rejected_with_the_closest_name():
    assert find_architecture("leafnett") is None
    with pytest.raises(InputError, match='"leafnet"'):
        get_architecture("leafnett")


def test_timm_entry_has_the_normalization_of_the_built_network():
    model = create_model("test_vit", CLASSES, image_size=32)
    assert model.metadata.mean == model.network.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    assert model.metadata.std == model.network.pretrained_cfg["std"]
    assert get_architecture("test_vit").licence == timm.get_pretrained_cfg("test_vit").license


def test_one_entry_adds_an_architecture(monkeypatch):
    entry = replace(get_architecture("deepcnn"), name="custom", default_image_size=40, default_class_count=7)
    monkeypatch.setitem(BUILTIN_ARCHITECTURES, "custom", entry)
    model = create_reference_model("custom")
    assert (model.metadata.arch, model.metadata.image_size, len(model.metadata.classes)) == ("custom", 40, 7)
    half_width_model = create_model("custom", model.metadata.classes, image_size=40, width=0.5)
    assert count_parameters(half_width_model) < count_parameters(model)


def test_torchvision_entry_has_the_normalization_of_its_default_weights():
    assert get_architecture("torchvision:efficientnet_v2_l").normalization.mean == (0.5, 0.5, 0.5)
    assert get_architecture("torchvision:resnet18").normalization == registry.IMAGENET_NORMALIZATION


def test_forward_pass_validation_rejects_a_wrong_class_count_or_image_size():
    model = create_model("test_vit", CLASSES, image_size=32)
    validate_forward_pass(model)
    with pytest.raises(InputError, match="classes"):
        validate_forward_pass(model.update(classes=CLASSES[:2]))
    with pytest.raises(InputError, match="image_size"):
        validate_forward_pass(model.update(image_size=8))  # Smaller than one patch.


def test_training_and_export_normalize_images_identically():
    model = create_model("leafnet", CLASSES, image_size=16)
    model = model.update(torch.nn.Identity(), mean=(0.4, 0.5, 0.6), std=(0.1, 0.2, 0.3))
    images = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    expected = (images / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.1, 0.2, 0.3])
    normalized = model.normalize_images(images)
    assert torch.allclose(normalized, expected.permute(0, 3, 1, 2), atol=1e-5)
    assert torch.equal(normalized, NormalizedInputModule(model)(images))
