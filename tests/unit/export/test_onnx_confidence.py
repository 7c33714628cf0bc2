import numpy as np
import onnx
import onnx.parser
import pytest
from pydantic import ValidationError

from plantcompress.export.onnx_confidence import (
    apply_calibration,
    measure_calibration_bytes,
    read_outlier_detector,
    remove_outlier_detector,
    serialize_with_features,
)
from plantcompress.formats.calibration import Calibration, OutlierDetector, get_detector_shape
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession

IMAGE_SIZE = 4
# Each head maps `pooled`, [batch, features], to `logits`. The value is the number of nodes that scaling adds.
HEADS = {
    "logits = Gemm(pooled, weight, bias)": 0,
    "product = MatMul(pooled, weight)\nlogits = Add(product, bias)": 0,
    "float_weight = DequantizeLinear(int8_weight, scale)\nlogits = Gemm(pooled, float_weight, bias)": 0,
    "cast = Cast<to = 1>(int8_weight)\nscaled = Mul(cast, scale)\nlogits = Gemm(pooled, scaled, bias)": 0,
    "linear = Gemm(pooled, weight, bias)\nlogits = LogSoftmax(linear)": 1,
}


def build_model(head, feature_count):
    """Return a model whose first layer shares the constant `scale` with any quantized head."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        classifier (uint8[batch, {IMAGE_SIZE}, {IMAGE_SIZE}, 3] image) => (float[batch, 3] logits) {{
            pixels = Cast<to = 1>(image)
            flat = Flatten(pixels)
            normalized = Mul(flat, scale)
            pooled = MatMul(normalized, projection)
            {head}
        }}""")
    rng = np.random.default_rng(0)
    constants = {
        "scale": np.array(0.01, np.float32),
        "projection": rng.normal(0, 0.1, (3 * IMAGE_SIZE**2, feature_count)).astype(np.float32),
        "weight": rng.normal(size=(feature_count, 3)).astype(np.float32),
        "int8_weight": rng.integers(-127, 128, (feature_count, 3), np.int8),
        "bias": rng.normal(size=3).astype(np.float32),
    }
    for name, values in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.helper.set_model_props(model, {"classes": '["a", "b", "c"]'})
    return model


def create_detector(feature_count):
    rng = np.random.default_rng(0)
    shape = get_detector_shape(feature_count)
    return OutlierDetector.from_arrays(
        weight=rng.integers(-127, 128, shape, np.int8),
        scale=rng.uniform(0.001, 0.01, shape[0]).astype(np.float32),
        bias=rng.uniform(0, 20, shape[0]).astype(np.float32),
    )


@pytest.fixture
def images():
    return np.random.default_rng(0).integers(0, 256, (5, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)


@pytest.mark.parametrize(("head", "added_node_count"), HEADS.items())
def test_temperature_divides_the_logits(head, added_node_count, images):
    model = build_model(head, feature_count=8)
    node_count = len(model.graph.node)
    expected = OnnxRuntimeSession(model.SerializeToString()).compute_logits(images) / 0.4
    apply_calibration(model, Calibration(calibration_temperature=0.4))
    logits = OnnxRuntimeSession(model.SerializeToString()).compute_logits(images)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert len(model.graph.node) == node_count + added_node_count


@pytest.mark.parametrize("feature_count", [1, 96, 128, 320, 1280, 4096])
def test_detector_is_computed_read_back_and_removed_within_3_kb(feature_count, images):
    model = build_model(next(iter(HEADS)), feature_count)
    original_content = model.SerializeToString()
    logits, features = OnnxRuntimeSession(serialize_with_features(model)).compute_features(images)
    reserved_bytes = measure_calibration_bytes(model)
    detector = create_detector(feature_count)
    assert read_outlier_detector(model) is None

    apply_calibration(
        model, Calibration(outlier_detector=detector, unsure_below=0.6543, logit_range=(-100, 100))
    )
    outputs = OnnxRuntimeSession(model.SerializeToString()).compute_outputs(images)
    np.testing.assert_array_equal(outputs.logits, logits)
    np.testing.assert_allclose(
        outputs.outlier_scores, detector.compute_scores(features), rtol=1e-4, atol=1e-3
    )
    assert model.ByteSize() - len(original_content) == reserved_bytes <= 3000
    assert read_outlier_detector(model) == detector

    remove_outlier_detector(model)
    del model.metadata_props[1:]
    assert model.SerializeToString() == original_content


def test_model_without_a_detector_has_zero_outlier_scores(images):
    session = OnnxRuntimeSession(build_model(next(iter(HEADS)), 8).SerializeToString())
    assert session.compute_outputs(images).outlier_scores.tolist() == [0] * len(images)


def test_detector_round_trips_through_json_and_rejects_inconsistent_shapes():
    detector = create_detector(96)
    assert OutlierDetector.model_validate_json(detector.model_dump_json()) == detector
    with pytest.raises(ValidationError):
        OutlierDetector(weight_bytes=b"abc", unit_scales=[1, 1], unit_biases=[0, 0])
