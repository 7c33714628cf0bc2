"""Measuring another tool's ONNX file, and merging its report with a run's."""

import numpy as np
import onnx
import pytest
from helpers import REPOSITORY_ROOT
from onnx import TensorProto, helper, numpy_helper

from plantcompress.errors import InputError
from plantcompress.export.foreign_onnx import ForeignSession, adapt_foreign_model, read_foreign_model
from plantcompress.inference.session import softmax

CLASSES = ["rust", "mosaic", "mildew", "leaf spot", "healthy", "blight"]
WEIGHT = np.random.default_rng(0).normal(size=(3, len(CLASSES))).astype(np.float32)
MEAN = (0.1, 0.2, 0.3)
STD = (0.5, 0.6, 0.7)


def write_classifier(file, input_shape=(1, 3, 32, 32), has_softmax=False, **save_options):
    """Write a linear classifier of the mean colour, whose tensors have the names that `model.onnx` uses."""
    axes = [2, 3] if input_shape[1] == 3 else [1, 2]
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["colour"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["colour", "weight"], ["scores"]),
        helper.make_node("Softmax" if has_softmax else "Identity", ["scores"], ["logits"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, input_shape)
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, len(CLASSES)])
    graph = helper.make_graph(
        nodes, "classifier", [image], [logits], [numpy_helper.from_array(WEIGHT, "weight")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8),
        file,
        **save_options,
    )
    return file


@pytest.mark.parametrize("has_softmax", [False, True])
@pytest.mark.parametrize("input_shape", [(1, 3, 32, 32), ("batch", "height", "width", 3)])
def test_adapted_model_has_the_original_probabilities(input_shape, has_softmax, tmp_path):
    model = read_foreign_model(write_classifier(tmp_path / "other.onnx", input_shape, has_softmax))
    session = ForeignSession(adapt_foreign_model(model, CLASSES, MEAN, STD, image_size=32))
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    expected_logits = ((images / 255 - MEAN) / STD).mean(axis=(1, 2)) @ WEIGHT
    np.testing.assert_allclose(softmax(session.compute_logits(images)), softmax(expected_logits), atol=1e-4)


@pytest.mark.parametrize(
    ("input_shape", "classes"),
    [
        ((1, 3, 32, 48), CLASSES),
        ((1, 3, "h", "w"), CLASSES),
        ((4, 3, 32, 32), CLASSES),
        ((1, 3, 32, 32), CLASSES[:2]),
    ],
)
def test_unsupported_input_or_wrong_class_count_is_rejected(input_shape, classes, tmp_path):
    model = read_foreign_model(write_classifier(tmp_path / "other.onnx", input_shape))
    with pytest.raises(InputError, match=r"other\.onnx"):
        adapt_foreign_model(model, classes, MEAN, STD, image_size=None)


def test_size_includes_external_weights(tmp_path):
    file = write_classifier(tmp_path / "other.onnx", save_as_external_data=True, size_threshold=0)
    assert read_foreign_model(file).size_bytes == file.stat().st_size + WEIGHT.nbytes


def test_own_model_is_not_foreign():
    assert read_foreign_model(REPOSITORY_ROOT / "tests/stored/format-1/models/int8/model.onnx") is None


def test_report_merges_with_a_run(run_cli, run_directory, tmp_path):
    file = write_classifier(tmp_path / "other.onnx")
    assert "--classes" in run_cli("measure", file, "--data", run_directory).get_input_error()
    options = [
        "--classes",
        ",".join(CLASSES),
        "--mean",
        "0.5",
        "--std",
        "0.5,0.5,0.5",
        "--out",
        tmp_path / "other",
    ]
    (result,) = run_cli("measure", file, "--data", run_directory, *options, "--json").parse_json()["models"]
    assert (result["size_bytes"], result["macs"]) == (file.stat().st_size, WEIGHT.size)
    merged_models = run_cli("report", run_directory, tmp_path / "other", "--json").parse_json()["models"]
    assert (merged_models[-1]["name"], merged_models[-1]["accuracy"]) == ("other", result["accuracy"])
