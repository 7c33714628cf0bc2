"""Fit a model's `Calibration`: temperature and thresholds on `val`, the outlier detector on `train`."""

import math

import numpy as np
from PIL import Image, ImageEnhance

from plantcompress.data.class_balance import sample_balanced_indices
from plantcompress.data.dataset import Dataset
from plantcompress.data.outliers import generate_distorted_images, generate_procedural_images
from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.evaluation.confidence import (
    OUTLIER_REJECTION_FRACTION,
    compute_unsure_threshold,
    compute_upper_quantile,
    fit_temperature,
)
from plantcompress.evaluation.metrics import extract_features
from plantcompress.formats.calibration import Calibration, OutlierDetector
from plantcompress.images import ImageArray, resize_image
from plantcompress.inference.session import FeatureSession, FloatArray, softmax
from plantcompress.quantization.calibration import LOGIT_HEADROOM
from plantcompress.training.outlier_detector import OutlierGroup, TrainedDetector, train_outlier_detector

# The number of training images is what `INFERENCE_BUDGET_GFLOPS` allows within these limits. Half as many
# outliers are generated.
INFERENCE_BUDGET_GFLOPS = 120
MIN_INLIER_COUNT = 96
MAX_INLIER_COUNT = 1024
# An image without a plant must be rejected at any threshold that the validation split gives. In logits.
PROCEDURAL_MARGIN = 3
BRIGHTNESS_RANGE = (0.75, 1.25)
# If the validation scores are all far below the detector's decision boundary, the threshold stays at this
# fraction of it. A lower one would reject ordinary variation that a small validation split lacks.
MIN_THRESHOLD_FRACTION = 0.5


def fit_calibration(
    session: FeatureSession,
    dataset: Dataset,
    gflops: float,
    val_logits: FloatArray,
    val_features: FloatArray,
    val_labels: IndexArray,
) -> Calibration:
    """Fit the calibration of the uncalibrated model in `session`, which costs `gflops` for each image.

    The arrays have one row for each validation image, and `val_labels` indexes `session.classes`.
    """
    temperature = fit_temperature(val_logits, val_labels)
    confidence = softmax(val_logits / temperature).max(axis=1)
    inlier_count = int(np.clip(INFERENCE_BUDGET_GFLOPS / gflops, MIN_INLIER_COUNT, MAX_INLIER_COUNT))
    detector = train_outlier_detector(*extract_detector_features(session, dataset, inlier_count))
    return Calibration(
        calibration_temperature=temperature,
        unsure_below=compute_unsure_threshold(confidence, val_logits.argmax(axis=1) == val_labels),
        outlier_detector=_set_outlier_threshold(detector, val_features),
        logit_range=_compute_logit_range(val_logits / temperature),
    )


def _compute_logit_range(logits: FloatArray) -> tuple[float, float]:
    """Return an integer range that contains 0, for int8 logits. Clipping would tie the top classes."""
    low = min(float(logits.min()), 0) - 1
    high = LOGIT_HEADROOM * max(float(logits.max()), 0) + 1
    return math.floor(low), math.ceil(high)


def extract_detector_features(
    session: FeatureSession, dataset: Dataset, inlier_count: int
) -> tuple[FloatArray, list[OutlierGroup]]:
    """Return the features of `inlier_count` training images, of generated outliers and of negatives."""

    def extract_image_features(images: ImageArray) -> FloatArray:
        return extract_features(session, images.__getitem__, len(images), "Fitting the outlier detector")[1]

    inliers = _read_inliers(dataset.get_train_images(), session, inlier_count)
    procedural_images = generate_procedural_images(inlier_count // 4, session.image_size)
    distorted_images = generate_distorted_images(inliers, inlier_count // 4)
    outlier_groups = [
        OutlierGroup(extract_image_features(procedural_images), weight=0.5, margin=PROCEDURAL_MARGIN),
        OutlierGroup(extract_image_features(distorted_images), weight=0.5),
    ]
    if dataset.negatives:
        negatives = dataset.negatives.get_images()
        indices = np.resize(negatives.sample_indices(inlier_count), inlier_count // 2)
        negative_images = _read_augmented_images(negatives, indices, session.image_size)
        outlier_groups.append(OutlierGroup(extract_image_features(negative_images)))
    return extract_image_features(inliers), outlier_groups


def _read_inliers(train_images: ImageSubset, session: FeatureSession, count: int) -> ImageArray:
    """Sample the model's classes in turn, so that a rare class is not an outlier. Images repeat if few."""
    known_indices = np.flatnonzero(train_images.map_labels(session.classes) >= 0)
    indices = known_indices[sample_balanced_indices(train_images.labels[known_indices], count)]
    return _read_augmented_images(train_images, np.resize(indices, count), session.image_size)


def _read_augmented_images(images: ImageSubset, indices: IndexArray, image_size: int) -> ImageArray:
    """Return the images at `indices` at `image_size` pixels, with random flips and brightness."""
    rng = np.random.default_rng(0)
    augmented_images = np.empty((len(indices), image_size, image_size, 3), np.uint8)
    for output_index, index in enumerate(indices):
        (pixels,) = images.read_images(slice(index, index + 1))
        image = Image.fromarray(pixels)
        if rng.integers(2):
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if rng.integers(2):
            image = ImageEnhance.Brightness(image).enhance(rng.uniform(*BRIGHTNESS_RANGE))
        augmented_images[output_index] = resize_image(image, image_size)
    return augmented_images


def _set_outlier_threshold(detector: TrainedDetector, val_features: FloatArray) -> OutlierDetector:
    """Scale `detector` to reject at most `OUTLIER_REJECTION_FRACTION` of images like the validation split."""
    val_scores = detector.quantize().compute_scores(val_features)
    val_threshold = compute_upper_quantile(val_scores, OUTLIER_REJECTION_FRACTION)
    return detector.quantize(max(val_threshold, MIN_THRESHOLD_FRACTION * detector.boundary))
