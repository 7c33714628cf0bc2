import numpy as np
import pytest

from plantcompress.data.storage import ImageSubset
from plantcompress.errors import InputError
from plantcompress.evaluation.metrics import DatasetPredictions, compute_metrics
from plantcompress.inference.session import InferenceSession


class MetadataSession(InferenceSession):
    def __init__(self, unsure_below):
        self.metadata = {"classes": '["rust", "blight"]', "unsure_below": str(unsure_below)}


PREDICTIONS = DatasetPredictions(
    top_classes=np.array([[1, 0], [0, 1], [0, 1], [0, 1]]),
    confidence=np.array([0.9, 0.55, 0.9, 0.9], np.float32),
    outlier_scores=np.array([0, 0, 3, 0], np.float32),
)


def create_images(classes):
    return ImageSubset(None, np.arange(4), np.array([0, 0, 1, 2]), classes)


def test_images_of_a_class_that_the_model_lacks_are_errors():
    images = create_images(["blight", "mosaic", "rust"])
    metrics, predicted = compute_metrics(PREDICTIONS, MetadataSession(0.6), images, "data")
    assert predicted.tolist() == [0, 2, 2, 2]
    assert metrics.accuracy == 0.5
    assert metrics.class_recall == [0.5, 0, 1]
    assert metrics.class_precision == [1, None, 1 / 3]
    assert metrics.answered_fraction == 0.5
    assert metrics.answered_accuracy == 1


def test_answered_accuracy_is_none_if_no_image_is_answered():
    metrics, _ = compute_metrics(
        PREDICTIONS, MetadataSession(1), create_images(["blight", "x", "rust"]), "data"
    )
    assert metrics.answered_fraction == 0
    assert metrics.answered_accuracy is None


def test_data_that_shares_no_class_with_the_model_is_rejected():
    with pytest.raises(InputError):
        compute_metrics(PREDICTIONS, MetadataSession(0), create_images(["a", "b", "c"]), "data")
