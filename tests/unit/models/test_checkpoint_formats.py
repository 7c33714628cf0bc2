"""Checkpoints as training frameworks write them: other objects, EMA weights, class names and custom heads."""

import argparse
import collections
import enum
import json
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from plantcompress.errors import InputError
from plantcompress.models.builder import create_model
from plantcompress.models.checkpoint_file import read_checkpoint
from plantcompress.models.checkpoints import load_trained_weights
from plantcompress.models.serialization import load_model, save_model

CLASSES = ["rust", "Healthy", "scab"]
STATE_DICT = {"fc.weight": torch.ones(3, 2), "fc.bias": torch.ones(3)}
EMA_STATE_DICT = {key: 2 * tensor for key, tensor in STATE_DICT.items()}


def save_and_read(content, directory, **save_options):
    torch.save(content, directory / "last.ckpt", **save_options)
    return read_checkpoint(directory / "last.ckpt")


@pytest.fixture
def trainer_objects(monkeypatch):
    """Objects of a library that is importable only while they are saved."""
    module = types.ModuleType("trainer_library")
    module.Config = type("Config", (), {"__module__": module.__name__})
    module.Items = type("Items", (list,), {"__module__": module.__name__})
    module.Options = type("Options", (dict,), {"__module__": module.__name__})
    module.Mode = enum.Enum("Mode", "TRAIN", module=module.__name__)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    config = module.Config()
    config.parent = config
    config.flags = collections.defaultdict(dict, a={module.Mode.TRAIN: {1, 2}})
    return [
        config,
        module.Items([1, 2]),
        module.Options(lr=1),
        np.arange(3),
        Path("data"),
        b"bytes",
        slice(3),
    ]


@pytest.mark.parametrize(
    "save_options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_any_object_beside_the_state_dict_is_ignored_without_an_import(
    trainer_objects, tmp_path, save_options
):
    torch.save({"model": STATE_DICT, "other": trainer_objects}, tmp_path / "last.ckpt", **save_options)
    sys.modules["trainer_library"] = None  # An import of it now raises.
    torch.testing.assert_close(read_checkpoint(tmp_path / "last.ckpt").state_dict, STATE_DICT)


def test_pickled_call_of_a_library_function_is_not_made(tmp_path):
    class ArrayWriter:
        def __reduce__(self):
            return np.savetxt, (str(tmp_path / "written"), [1])

    checkpoint = save_and_read({"state_dict": STATE_DICT, "callback": ArrayWriter()}, tmp_path)
    assert checkpoint.state_dict.keys() == STATE_DICT.keys()
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize("content", [nn.Linear(2, 3), {"model": nn.Linear(2, 3)}, {"epoch": 1}, [1]], ids=str)
def test_file_without_a_state_dict_is_rejected(content, tmp_path):
    with pytest.raises(InputError):
        save_and_read(content, tmp_path)


def test_torchscript_archive_is_rejected(tmp_path):
    torch.save(STATE_DICT, tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt", "a") as archive:
        archive.writestr("model/constants.pkl", b"")  # The member that marks a TorchScript archive.
    with pytest.raises(InputError, match="TorchScript"):
        read_checkpoint(tmp_path / "model.pt")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(position=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_corrupt_checkpoint_is_read_or_rejected_as_input(tmp_path_factory, position, byte):
    file = tmp_path_factory.getbasetemp() / "corrupt.ckpt"
    torch.save({"model": STATE_DICT, "args": argparse.Namespace(lr=1)}, file)
    content = bytearray(file.read_bytes())
    content[int(position * 400)] = byte  # The pickle is at the start of the archive.
    file.write_bytes(content)
    try:
        state_dict = read_checkpoint(file).state_dict
    except InputError as error:
        assert file.name in str(error)
    else:
        assert all(isinstance(tensor, torch.Tensor) for tensor in state_dict.values())


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema", "ema"])
def test_ema_weights_are_preferred(key, tmp_path):
    checkpoint = save_and_read(
        {"state_dict": STATE_DICT, key: EMA_STATE_DICT, "schema": STATE_DICT}, tmp_path
    )
    torch.testing.assert_close(checkpoint.state_dict, EMA_STATE_DICT)


def test_ema_of_the_parameters_alone_keeps_the_buffers(tmp_path):
    buffers = {"norm.running_mean": torch.ones(2)}
    checkpoint = save_and_read({"model": STATE_DICT | buffers, "ema": EMA_STATE_DICT}, tmp_path)
    torch.testing.assert_close(checkpoint.state_dict, EMA_STATE_DICT | buffers)


def test_ema_prefix_is_preferred_in_a_flat_state_dict(tmp_path):
    models = [create_model("leafnet2-xs", CLASSES, 32) for _ in range(3)]
    tensors = models[0].network.state_dict(prefix="net.") | models[1].network.state_dict(
        prefix="net_ema.module."
    )
    load_trained_weights(models[2], save_and_read({"weights": tensors}, tmp_path))
    torch.testing.assert_close(models[2].network.state_dict(), models[1].network.state_dict())


@pytest.mark.parametrize(
    "values",
    [
        {"class_to_idx": {"Healthy": 1, "rust": 0, "scab": 2}},
        {"idx_to_class": dict(enumerate(CLASSES))},
        {"meta": {"dataset_meta": {"classes": tuple(CLASSES)}}},
        {"args": argparse.Namespace(class_names=CLASSES, num_classes=3)},
    ],
    ids=lambda values: next(iter(values)),
)
def test_stored_class_order_is_found(values, tmp_path):
    assert save_and_read({"state_dict": STATE_DICT, **values}, tmp_path).class_lists == [CLASSES]


def test_class_order_is_found_in_safetensors_metadata(tmp_path):
    save_file(
        STATE_DICT, tmp_path / "model.safetensors", metadata={"labels": json.dumps(CLASSES), "format": "pt"}
    )
    assert read_checkpoint(tmp_path / "model.safetensors").class_lists == [CLASSES]


def create_mlp(input_width):
    return nn.Sequential(nn.Dropout(), nn.Linear(input_width, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("name", "module", "create_head", "hidden_widths"),
    [
        ("shufflenet_v2_x0_5", "fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(1024, 3)), None),
        ("shufflenet_v2_x0_5", "fc", lambda: create_mlp(1024), [8]),
        ("mobilenet_v3_small", "classifier", lambda: nn.Linear(576, 3), []),
        ("mobilenet_v3_small", "classifier.3", lambda: create_mlp(1024), [8]),
    ],
)
def test_custom_head_is_recognized_and_reopens(name, module, create_head, hidden_widths, tmp_path):
    network = torchvision.models.get_model(name)
    network.set_submodule(module, create_head())
    checkpoint = save_and_read(network.state_dict(), tmp_path)
    save_model(load_trained_weights(create_model(f"torchvision:{name}", CLASSES, 32), checkpoint), tmp_path)
    model = load_model(tmp_path)
    assert getattr(model.metadata.custom_head, "hidden_widths", None) == hidden_widths
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.network(inputs), network.eval()(inputs))


def test_head_beside_a_prefixed_encoder_is_recognized(tmp_path):
    encoder = create_model("test_resnet", CLASSES, 32).network
    head = create_mlp(encoder.num_features)
    encoder.reset_classifier(0)
    network = nn.Sequential(collections.OrderedDict(backbone=encoder, head=head)).eval()
    checkpoint = save_and_read(network.state_dict(), tmp_path)
    model = load_trained_weights(create_model("test_resnet", CLASSES, 32), checkpoint)
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.network(inputs), network(inputs))


def test_googlenet_checkpoint_with_auxiliary_heads_gives_its_original_logits(tmp_path):
    network = torchvision.models.googlenet(num_classes=3, transform_input=True, init_weights=False).eval()
    nn.init.normal_(network.conv1.conv.weight, std=1e6)  # Otherwise the input's effect vanishes with depth.
    checkpoint = save_and_read(network.state_dict(), tmp_path)
    model = load_trained_weights(create_model("torchvision:googlenet", CLASSES, 32), checkpoint)
    images = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    imagenet_model = model.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    expected_logits = network(imagenet_model.normalize_images(images))
    torch.testing.assert_close(
        model.network(model.normalize_images(images)), expected_logits, atol=1e-4, rtol=1e-3
    )
    assert isinstance(model.network.train()(model.normalize_images(images)), torch.Tensor)
