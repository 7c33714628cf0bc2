import json

import numpy as np
import onnx
import onnx.parser
import pytest
from helpers import write_test_images

from plantcompress.errors import InputError
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.prediction import predict_images
from plantcompress.inference.session import get_top_k_indices, softmax

CLASSES = ["red", "green", "blue"]
# Each logit is the mean of one color channel.
CHANNEL_MEAN_MODEL = """
<ir_version: 10, opset_import: ["" : 17]>
channel_mean (uint8[N, 4, 4, 3] image) => (float[N, 3] logits) {
    pixels = Cast<to = 1>(image)
    logits = ReduceMean<axes = [1, 2], keepdims = 0>(pixels)
}
"""


def serialize_model(**metadata: str) -> bytes:
    model = onnx.parser.parse_model(CHANNEL_MEAN_MODEL)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


@pytest.fixture
def model_file(tmp_path):
    file = tmp_path / "model.onnx"
    file.write_bytes(serialize_model(classes=json.dumps(CLASSES), unsure_below="0.75"))
    return file


@pytest.mark.parametrize("k", [1, 5, 9, 30])
@pytest.mark.parametrize("class_count", [2, 20])
def test_top_k_indices_match_a_stable_sort(k, class_count):
    scores = np.random.default_rng(k).integers(0, 6, (50, class_count)).astype(np.float32)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(get_top_k_indices(scores, k), expected)


def test_softmax_does_not_overflow_on_large_logits():
    probabilities = softmax(np.array([[1000, 1000, 0]], np.float32))
    np.testing.assert_allclose(probabilities, [[0.5, 0.5, 0]])


def test_session_reads_image_size_and_metadata_from_the_file(model_file):
    session = OnnxRuntimeSession(model_file)
    assert session.image_size == 4
    assert session.classes == CLASSES
    assert session.unsure_below == 0.75


def test_unsure_threshold_defaults_to_zero():
    assert OnnxRuntimeSession(serialize_model(classes=json.dumps(CLASSES))).unsure_below == 0


def test_model_without_classes_metadata_is_rejected():
    with pytest.raises(InputError):
        OnnxRuntimeSession(serialize_model())


def test_skipping_an_unreadable_file_keeps_paths_and_predictions_aligned(model_file, tmp_path):
    # Enough images for batches of more than one on most machines.
    paths = write_test_images(tmp_path, ["images"], count=64)
    paths[0].write_bytes(b"")
    predictions = predict_images(model_file, [tmp_path / "images"])
    expected = predict_images(model_file, sorted(paths[1:]))
    assert predictions == expected


def test_directory_without_readable_images_is_rejected(model_file, tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(InputError):
        predict_images(model_file, [tmp_path])
