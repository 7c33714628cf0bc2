"""Run a session over a set of images and compute classification metrics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plantcompress.concurrency import map_in_threads
from plantcompress.console import track_progress
from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.errors import InputError, suggest_match
from plantcompress.evaluation.confidence import (
    compute_calibration_error,
    compute_coverage_curve,
    compute_reliability_bins,
)
from plantcompress.evaluation.statistics import compute_wilson_interval
from plantcompress.formats.bitset import encode_bitset
from plantcompress.formats.report import AccuracyMetrics
from plantcompress.images import ImageArray
from plantcompress.inference.session import (
    INFERENCE_BATCH_SIZE,
    FeatureSession,
    FloatArray,
    InferenceSession,
    SessionOutputs,
    compute_unsure_mask,
    get_top_k_indices,
    softmax,
)

TOP_K = 5
# The index of a predicted class that the dataset does not have.
UNKNOWN_CLASS_INDEX = -1


@dataclass(frozen=True)
class DatasetPredictions:
    """A session's predictions for N images. Logits are not kept: with many classes they are too large."""

    top_classes: IndexArray
    """The most probable indices into the session's classes, of shape (N, min(TOP_K, classes))."""
    confidence: FloatArray
    """The probability of the top-1 class, of shape (N,)."""
    outlier_scores: FloatArray
    """Shape (N,)."""

    @property
    def predicted(self) -> IndexArray:
        """The top-1 index into the session's classes, of shape (N,)."""
        return self.top_classes[:, 0]


def predict_dataset(
    session: InferenceSession,
    images: ImageSubset,
    description: str,
    transform: Callable[[ImageArray], ImageArray] | None = None,
) -> DatasetPredictions:
    """Classify `images` on all CPU cores, under the progress label `description`.

    `transform` is applied to each uint8 batch of shape (N, H, W, 3) before inference.
    """

    def compute_batch_outputs(batch_slice: slice) -> SessionOutputs:
        batch = images.read_images(batch_slice)
        if transform is not None:
            batch = transform(batch)
        return session.compute_outputs(batch)

    top_classes = np.empty((len(images), min(TOP_K, len(session.classes))), np.int64)
    confidence = np.empty(len(images), np.float32)
    outlier_scores = np.empty(len(images), np.float32)
    batch_slices = images.list_batch_slices(INFERENCE_BATCH_SIZE)
    with track_progress(description, len(images)) as advance:
        batch_outputs = map_in_threads(compute_batch_outputs, batch_slices)
        for batch_slice, outputs in zip(batch_slices, batch_outputs, strict=True):
            top_classes[batch_slice] = get_top_k_indices(outputs.logits, TOP_K)
            confidence[batch_slice] = softmax(outputs.logits).max(axis=1)
            outlier_scores[batch_slice] = outputs.outlier_scores
            advance(len(outputs.logits))
    return DatasetPredictions(top_classes=top_classes, confidence=confidence, outlier_scores=outlier_scores)


def extract_features(
    session: FeatureSession, read_images: Callable[[slice], ImageArray], image_count: int, description: str
) -> tuple[FloatArray, FloatArray]:
    """Return the logits (N, classes) and the head's input (N, feature count) of N = `image_count` images.

    `description` labels the progress.
    """

    def compute_batch_features(start: int) -> tuple[FloatArray, FloatArray]:
        return session.compute_features(read_images(slice(start, start + INFERENCE_BATCH_SIZE)))

    logit_batches = []
    feature_batches = []
    batch_starts = range(0, image_count, INFERENCE_BATCH_SIZE)
    with track_progress(description, image_count) as advance:
        for logits, features in map_in_threads(compute_batch_features, batch_starts):
            logit_batches.append(logits)
            feature_batches.append(features)
            advance(len(logits))
    return np.concatenate(logit_batches), np.concatenate(feature_batches)


def get_session_labels(session: InferenceSession, images: ImageSubset, dataset_name: str) -> IndexArray:
    """Return the labels of `images` as indices into `session.classes`, or -1 for a class that it lacks.

    Raises `InputError`, which names `dataset_name`, if the model has the class of none of the images.
    """
    labels = images.map_labels(session.classes)
    if (labels < 0).all():
        name = images.classes[images.labels[0]]
        raise InputError(
            f'{dataset_name}: the model has none of these classes, such as "{name}". '
            f"{suggest_match(name, session.classes)}"
        )
    return labels


def compute_metrics(
    predictions: DatasetPredictions, session: InferenceSession, images: ImageSubset, dataset_name: str
) -> tuple[AccuracyMetrics, IndexArray]:
    """Return the metrics of `predictions`, and each image's predicted index into `images.classes`.

    Macro averages cover only the classes that have at least one image.
    """
    session_labels = get_session_labels(session, images, dataset_name)
    correct = predictions.predicted == session_labels
    top_k_correct = (predictions.top_classes == session_labels[:, None]).any(axis=1)

    class_indices = {name: index for index, name in enumerate(images.classes)}
    session_to_dataset = np.array([class_indices.get(name, UNKNOWN_CLASS_INDEX) for name in session.classes])
    predicted = session_to_dataset[predictions.predicted]

    class_count = len(images.classes)
    support = np.bincount(images.labels, minlength=class_count)
    true_positives = np.bincount(images.labels[correct], minlength=class_count)
    predicted_counts = np.bincount(predicted[predicted != UNKNOWN_CLASS_INDEX], minlength=class_count)
    has_support = support > 0
    recall = true_positives[has_support] / support[has_support]
    f1_scores = 2 * true_positives[has_support] / (support + predicted_counts)[has_support]
    is_answered = ~compute_unsure_mask(
        predictions.confidence, predictions.outlier_scores, session.unsure_below
    )

    metrics = AccuracyMetrics(
        accuracy=float(correct.mean()),
        accuracy_interval=compute_wilson_interval(correct),
        macro_recall=float(recall.mean()),
        macro_f1=float(f1_scores.mean()),
        top5_accuracy=float(top_k_correct.mean()),
        worst_class_recall=float(recall.min()),
        calibration_error=compute_calibration_error(predictions.confidence, correct),
        answered_fraction=float(is_answered.mean()),
        answered_accuracy=float(correct[is_answered].mean()) if is_answered.any() else None,
        reliability=compute_reliability_bins(predictions.confidence, correct),
        coverage_curve=compute_coverage_curve(predictions.confidence, predictions.outlier_scores, correct),
        class_recall=_divide_counts(true_positives, support),
        class_precision=_divide_counts(true_positives, predicted_counts),
        confusion=_compute_confusion_entries(images.labels, predicted),
        correct=encode_bitset(correct),
    )
    return metrics, predicted


def _divide_counts(numerators: IndexArray, denominators: IndexArray) -> list[float | None]:
    """Return the elementwise quotients, with None where the denominator is zero."""
    return [
        float(numerator / denominator) if denominator else None
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]


def _compute_confusion_entries(labels: IndexArray, predicted: IndexArray) -> list[tuple[int, int, int]]:
    """Return the nonzero entries of the confusion matrix as (true class, predicted class, count)."""
    pairs, counts = np.unique(np.stack([labels, predicted], axis=1), axis=0, return_counts=True)
    return np.column_stack([pairs, counts]).tolist()
