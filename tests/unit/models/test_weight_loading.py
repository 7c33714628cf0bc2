"""Loading users' checkpoints, and saving and loading model directories."""

import argparse
import errno
import os
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from plantcompress.errors import InputError
from plantcompress.formats.model_metadata import format_licence
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.builder import create_model
from plantcompress.models.checkpoint_file import read_checkpoint
from plantcompress.models.checkpoints import load_trained_weights, load_weights
from plantcompress.models.importing import create_initial_model
from plantcompress.models.registry import get_architecture
from plantcompress.models.serialization import load_model, save_model

CLASSES = ["blight", "healthy", "rust"]


@pytest.fixture
def model():
    return create_model("leafnet", CLASSES, image_size=32, width=0.5)


def add_key_prefix(state_dict, prefix):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def assert_tensors_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


@pytest.mark.parametrize("arch", ["resnet10t", "torchvision:mnasnet0_5"])
def test_state_dict_loads_from_each_checkpoint_layout(arch, tmp_path):
    state_dict = create_model(arch, CLASSES, image_size=32).network.state_dict()
    checkpoints = [
        state_dict,
        {"model": add_key_prefix(state_dict, "module."), "epoch": 3},
        {"state_dict": add_key_prefix(state_dict, "model."), "hyper_parameters": argparse.Namespace()},
    ]
    for checkpoint in checkpoints:
        torch.save(checkpoint, tmp_path / "last.ckpt")
        model = load_trained_weights(
            create_model(arch, CLASSES, image_size=32), read_checkpoint(tmp_path / "last.ckpt")
        )
        assert_tensors_equal(model.network.state_dict(), state_dict)


def test_position_embedding_is_resampled_for_a_new_image_size(tmp_path):
    pretrained_network = create_model("test_vit", CLASSES, image_size=64).network
    network = create_model("test_vit", CLASSES, image_size=32).network
    save_file(pretrained_network.state_dict(), tmp_path / "weights.safetensors")
    load_weights(network, tmp_path / "weights.safetensors", new_head="head")
    assert network.pos_embed.shape[1] == 5
    assert torch.equal(network.pos_embed[:, 0], pretrained_network.pos_embed[:, 0])


def test_pickled_code_is_rejected_and_not_executed(model, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": model.network.state_dict(), "extra": DirectoryCreator()}, tmp_path / "last.pth")
    with pytest.raises(InputError, match=r"last\.pth"):
        load_trained_weights(model, read_checkpoint(tmp_path / "last.pth"))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("key", "tensor"),
    [("10.weight", None), ("extra.weight", torch.zeros(1)), ("10.weight", torch.zeros(9, 9))],
    ids=["missing", "unexpected", "wrong-shape"],
)
def test_mismatched_tensor_is_rejected_by_key(model, tmp_path, key, tensor):
    state_dict = model.network.state_dict()
    if tensor is None:
        del state_dict[key]
    else:
        state_dict[key] = tensor
    torch.save(state_dict, tmp_path / "weights.pth")
    with pytest.raises(InputError, match=key):
        load_trained_weights(model, read_checkpoint(tmp_path / "weights.pth"))


def test_checkpoint_with_two_networks_is_rejected(model, tmp_path):
    state_dict = model.network.state_dict()
    checkpoint = add_key_prefix(state_dict, "student.") | add_key_prefix(state_dict, "teacher.")
    torch.save(checkpoint, tmp_path / "weights.pth")
    with pytest.raises(InputError, match=r"student\..*teacher\."):
        load_trained_weights(model, read_checkpoint(tmp_path / "weights.pth"))


def test_saved_model_loads_with_its_weights_and_quantization_state(model, tmp_path):
    model.quantization_state["grid/conv2d"] = torch.tensor([0.5, 3.0])
    save_model(model, tmp_path)
    loaded_model = load_model(tmp_path)
    assert loaded_model.metadata == model.metadata
    assert_tensors_equal(loaded_model.network.state_dict(), model.network.state_dict())
    assert_tensors_equal(loaded_model.quantization_state, model.quantization_state)


def test_weights_file_has_default_permissions(model, tmp_path):
    save_model(model, tmp_path)
    (tmp_path / "reference").touch()
    assert ModelDirectory(tmp_path).weights_file.stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_failed_write_raises_os_error_with_errno(model, tmp_path):
    with pytest.raises(OSError) as raised:
        save_model(model, tmp_path / "missing")
    assert raised.value.errno == errno.ENOENT


def test_weights_that_do_not_match_the_metadata_are_rejected(model, tmp_path):
    save_model(model.update(width=1.0), tmp_path)
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_model(tmp_path)


@pytest.mark.parametrize(("arch", "licence_count"), [("test_resnet", 1), ("leafnet2-xs", 1), ("leafnet", 0)])
def test_weights_file_keeps_the_licence_of_the_published_weights(arch, licence_count, tmp_path):
    torch.save(create_model(arch, CLASSES, image_size=32).network.state_dict(), tmp_path / "weights.pth")
    config = SimpleNamespace(
        arch=arch, weights=str(tmp_path / "weights.pth"), image_size=32, width=None, pretrained=True
    )
    licences = create_initial_model(config, ["a", "b"]).metadata.licences
    assert licences == licence_count * [format_licence(arch, get_architecture(arch).licence)]


def test_weights_file_of_a_run_keeps_that_models_licences(model, tmp_path):
    save_model(model.update(licences=["teacher weights: MIT"]), tmp_path)
    weights = str(ModelDirectory(tmp_path).weights_file)
    config = SimpleNamespace(arch="leafnet", weights=weights, image_size=32, width=0.5, pretrained=True)
    assert create_initial_model(config, CLASSES).metadata.licences == ["teacher weights: MIT"]
