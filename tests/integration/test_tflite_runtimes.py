"""The directly written .tflite files, in LiteRT, tflite-micro and MediaPipe."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from int8_networks import TINY_MODEL_FILE, create_random_images, create_random_model

from plantcompress.evaluation.backends.base import create_backend
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.export.onnx_confidence import add_placeholder_calibration
from plantcompress.export.tflite.profile import profile_tflite
from plantcompress.inference.litert_session import LiteRTSession
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import softmax
from plantcompress.targets import TARGETS

MEDIAPIPE_SCRIPT = Path(__file__).with_name("classify_with_mediapipe.py")
NETWORK_ISOLATION_COMMAND = ("unshare", "--map-root-user", "--net")
# An int8 outlier score saturates at this value, which is above the threshold.
MAX_OUTLIER_SCORE = 255 / 128


def write_tflite(model: onnx.ModelProto, target_name: str = "litert") -> bytes:
    return create_backend(TARGETS[target_name]).render_files(model.SerializeToString())["model.tflite"]


def run_in_tflite_micro(content: bytes, image: np.ndarray, arena_bytes: int, output_count: int) -> list:
    """Return the real values of each output."""
    # tflite-micro has wheels only for x86-64 Linux.
    tflite_micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = tflite_micro.Interpreter.from_bytes(content, arena_size=arena_bytes)
    interpreter.set_input((image[None].astype(np.int16) - 128).astype(np.int8), 0)
    interpreter.invoke()
    outputs = []
    for index in range(output_count):
        qparams = interpreter.get_output_details(index)["quantization_parameters"]
        outputs.append((interpreter.get_output(index)[0] - qparams["zero_points"]) * qparams["scales"])
    return outputs


def can_isolate_network() -> bool:
    if not shutil.which(NETWORK_ISOLATION_COMMAND[0]):
        return False
    return subprocess.run([*NETWORK_ISOLATION_COMMAND, "true"], capture_output=True).returncode == 0


@pytest.mark.parametrize("seed", range(24))
def test_random_network_matches_onnxruntime_in_litert_and_in_the_computed_arena(seed):
    model = create_random_model(seed)
    graph = parse_int8_graph(model)
    images = create_random_images(graph.image.width)
    expected = OnnxRuntimeSession(model.SerializeToString()).compute_outputs(images)
    logit_range = [min(float(expected.logits.min()), 0) - 1, max(float(expected.logits.max()), 0) + 1]
    model.metadata_props.add(key="logit_range", value=json.dumps(logit_range))
    content = write_tflite(model)

    outputs = LiteRTSession(content).compute_outputs(images)
    arena_bytes = profile_tflite(content).arena_bytes
    micro_logits, micro_score = run_in_tflite_micro(content, images[0], arena_bytes, output_count=2)

    # The head's rows have unit norm, so this allows three steps in the features and one in the logits.
    tolerance = 3 * graph.head.input.scale + np.ptp(logit_range) / 255
    expected_scores = expected.outlier_scores.clip(max=MAX_OUTLIER_SCORE)
    np.testing.assert_allclose(outputs.logits, expected.logits, atol=tolerance)
    np.testing.assert_allclose(micro_logits, expected.logits[0], atol=tolerance)
    np.testing.assert_allclose(outputs.outlier_scores, expected_scores, atol=0.04)
    np.testing.assert_allclose(micro_score, expected_scores[0], atol=0.04)


def test_tiny_keeps_its_int4_weights_and_the_arena_is_at_most_5_percent_too_large():
    content = write_tflite(onnx.load(TINY_MODEL_FILE))
    (image,) = create_random_images(128, count=1)
    arena_bytes = profile_tflite(content).arena_bytes

    (logits,) = run_in_tflite_micro(content, image, arena_bytes, output_count=1)

    assert len(content) <= 55_000
    assert np.allclose(logits, OnnxRuntimeSession(TINY_MODEL_FILE).compute_logits(image[None])[0], atol=0.3)
    with pytest.raises(RuntimeError):
        run_in_tflite_micro(content, image, int(0.95 * arena_bytes), output_count=1)


def test_outlier_detector_adds_at_most_3_kb():
    model = onnx.load(TINY_MODEL_FILE)
    uncalibrated_size = len(write_tflite(model))
    add_placeholder_calibration(model)
    assert len(write_tflite(model)) - uncalibrated_size <= 3072


@pytest.mark.parametrize(
    ("target_name", "input_dtype", "output_name"),
    [("litert", np.int8, "logits"), ("mediapipe", np.uint8, "probabilities")],
)
def test_file_has_a_signature_and_is_within_its_footprint(target_name, input_dtype, output_name):
    model = create_random_model(seed=0)
    graph = parse_int8_graph(model)
    content = write_tflite(model, target_name)

    run_signature = Interpreter(model_content=content).get_signature_runner("serving_default")
    outputs = run_signature(image=np.zeros((1, graph.image.height, graph.image.width, 3), input_dtype))

    expected_shapes = {output_name: (1, len(graph.head.weights)), "outlier_score": (1, 1)}
    assert {name: values.shape for name, values in outputs.items()} == expected_shapes
    footprint = create_backend(TARGETS[target_name]).compute_footprint(graph)
    assert 0 <= footprint.size_bytes - len(content) < 100
    assert content == write_tflite(model, target_name)


def test_mediapipe_returns_class_names_probabilities_and_the_outlier_score(tmp_path):
    if not can_isolate_network():
        pytest.skip("MediaPipe sends usage metrics, and this machine cannot run it without a network")
    model = create_random_model(seed=0)
    class_count = len(parse_int8_graph(model).head.weights)
    classes = ["葉 é", "line\nbreak", *(f"class {index}" for index in range(2, class_count))]
    onnx.helper.set_model_props(model, {"classes": json.dumps(classes)})
    tflite_file = tmp_path / "model.tflite"
    tflite_file.write_bytes(write_tflite(model, "mediapipe"))
    onnx_session = OnnxRuntimeSession(model.SerializeToString())
    images = create_random_images(onnx_session.image_size)
    np.save(tmp_path / "images.npy", images)

    arguments = [MEDIAPIPE_SCRIPT, tflite_file, tmp_path / "images.npy"]
    results = json.loads(subprocess.check_output([*NETWORK_ISOLATION_COMMAND, sys.executable, *arguments]))

    expected = onnx_session.compute_outputs(images)
    labels = [name.replace("\n", " ") for name in classes]
    probabilities = [[class_scores[label] for label in labels] for class_scores, _ in results]
    np.testing.assert_allclose(probabilities, softmax(expected.logits), atol=0.03)
    outlier_scores = [outlier_head["outlier"] for _, outlier_head in results]
    np.testing.assert_allclose(outlier_scores, expected.outlier_scores.clip(max=MAX_OUTLIER_SCORE), atol=0.04)
