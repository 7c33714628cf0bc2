"""Compute and cache every machine-independent metric of a model file."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from plantcompress import cache
from plantcompress.data.dataset import Dataset
from plantcompress.data.samples import Split
from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.evaluation.metrics import (
    DatasetPredictions,
    compute_metrics,
    get_session_labels,
    predict_dataset,
)
from plantcompress.evaluation.robustness import (
    ROBUSTNESS_SAMPLE_COUNT,
    compute_corruption_accuracies,
    compute_reduced_sample_count,
)
from plantcompress.formats.report import AccuracyMetrics, ModelCost
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import InferenceSession

CONFIDENCE_DECIMALS = 6


class SplitPredictions(BaseModel):
    """The predicted class name and its confidence for each image of a split."""

    predicted: list[str]
    confidence: list[float]


class Evaluation(BaseModel):
    """The cost of a model file and, if there was a dataset, its results on the test split."""

    cost: ModelCost
    metrics: AccuracyMetrics = AccuracyMetrics()
    predicted: list[int] = []
    """The predicted index into the dataset's classes, for each test image."""
    predictions: dict[Split, SplitPredictions] = {}
    missing_classes: list[str] = []
    """The dataset's classes that the model lacks. Their images count as errors."""
    reduced_sample_count: int | None = None
    """The number of test images behind `metrics.robustness`, if it was reduced to save time."""

    def list_notes(self) -> list[str]:
        """Return the notes that a report needs in order to interpret `metrics`."""
        notes = []
        if self.missing_classes:
            notes.append(
                f"It lacks {len(self.missing_classes)} of the data's classes, such as "
                f'"{self.missing_classes[0]}". Their images count as errors.'
            )
        if self.reduced_sample_count is not None:
            notes.append(
                f"Its robustness is from a sample of {self.reduced_sample_count} test images. "
                "`measure --data` uses the full sample."
            )
        return notes


@dataclass(frozen=True)
class SessionFactory:
    """Creates a session in a runtime other than ONNX Runtime. `name` is part of the cache key."""

    name: str
    create: Callable[[], InferenceSession]
    compute_cost: Callable[[], ModelCost] | None = None
    """Returns the cost of what the session runs, if that is not the ONNX file."""


def hash_evaluation_code() -> str:
    """Return a digest of the source code and library versions that determine evaluation results."""
    modules = ("evaluation", "export.onnx_confidence", "inference", "images", "formats")
    return cache.hash_source_code(modules, ("onnxruntime", "pillow"))


def evaluate_model_file(
    file: Path,
    model_name: str,
    dataset: Dataset | None,
    extra_datasets: Mapping[str, Dataset] = {},
    session_factory: SessionFactory | None = None,
    include_val: bool = False,
    reduce_sample: bool = False,
) -> Evaluation:
    """Profile the ONNX model `file` and evaluate it on the test splits of `dataset` and `extra_datasets`.

    Without a `dataset`, only the cost is computed. `model_name` labels the progress. The result is cached.
    `include_val` adds the validation split to the result's `predictions`. `reduce_sample` measures the
    robustness of a costly model on fewer images.
    """
    splits: tuple[Split, ...] = ("val", "test") if include_val else ("test",)

    def compute_evaluation_json() -> str:
        session = session_factory.create() if session_factory else OnnxRuntimeSession(file)
        compute_cost = session_factory.compute_cost if session_factory else None
        cost = compute_cost() if compute_cost else _profile_onnx_file(file)
        evaluation = _compute_evaluation(
            cost, session, model_name, dataset, extra_datasets, splits=splits, reduce_sample=reduce_sample
        )
        return evaluation.model_dump_json()

    cache_key = cache.compute_digest(
        cache.hash_file(file),
        None if dataset is None else [_hash_split(dataset, split) for split in splits],
        {name: _hash_split(extra_dataset) for name, extra_dataset in extra_datasets.items()},
        None if session_factory is None else session_factory.name,
        reduce_sample,
        hash_evaluation_code(),
    )
    return Evaluation.model_validate_json(
        cache.get_or_compute_text("metrics", cache_key, compute_evaluation_json)
    )


def compute_feature_embedding(
    file: Path, dataset: Dataset, image_size: int
) -> list[tuple[float, float, int]]:
    """Return the cached t-SNE points (x, y, label) of the ONNX model `file` on a sample of the test split."""

    def compute_embedding_json() -> str:
        # Imported here so that a cache hit does not import onnx.
        from plantcompress.evaluation.embedding import compute_tsne_embedding

        images = dataset.get_eval_images("test", image_size)
        return json.dumps(compute_tsne_embedding(file.read_bytes(), images))

    cache_key = cache.compute_digest(cache.hash_file(file), _hash_split(dataset), hash_evaluation_code())
    points = json.loads(cache.get_or_compute_text("embedding", cache_key, compute_embedding_json))
    return [tuple(point) for point in points]


def _hash_split(dataset: Dataset, split: Split = "test") -> str:
    return cache.compute_digest(dataset.compute_fingerprint(split), dataset.classes)


def _profile_onnx_file(file: Path) -> ModelCost:
    # Imported here so that a cache hit does not import onnx.
    from plantcompress.evaluation.onnx_profile import profile_onnx_model

    return profile_onnx_model(file.read_bytes())


def _compute_evaluation(
    cost: ModelCost,
    session: InferenceSession,
    model_name: str,
    dataset: Dataset | None,
    extra_datasets: Mapping[str, Dataset],
    splits: tuple[Split, ...],
    reduce_sample: bool,
) -> Evaluation:
    evaluation = Evaluation(cost=cost)
    if dataset is None:
        return evaluation
    for split in splits:
        images = dataset.get_eval_images(split, session.image_size)
        predictions = predict_dataset(session, images, f"{model_name}: evaluating on {split}")
        evaluation.predictions[split] = SplitPredictions(
            predicted=[session.classes[index] for index in predictions.predicted],
            confidence=predictions.confidence.astype(float).round(CONFIDENCE_DECIMALS).tolist(),
        )
        if split == "test":
            sample_count = min(len(images), ROBUSTNESS_SAMPLE_COUNT)
            reduced_count = compute_reduced_sample_count(len(images), cost.gflops)
            if reduce_sample and reduced_count < sample_count:
                sample_count = reduced_count
                evaluation.reduced_sample_count = reduced_count
            evaluation.metrics, predicted = _evaluate_test_split(
                session, model_name, images, predictions, dataset.name, sample_count=sample_count
            )
            evaluation.predicted = predicted.tolist()
    evaluation.missing_classes = sorted(set(dataset.classes) - set(session.classes))
    for dataset_name, extra_dataset in extra_datasets.items():
        images = extra_dataset.get_eval_images("test", session.image_size)
        predictions = predict_dataset(session, images, f"{model_name}: evaluating on {dataset_name}")
        labels = get_session_labels(session, images, dataset_name)
        evaluation.metrics.extra_tests[dataset_name] = float((predictions.predicted == labels).mean())
    return evaluation


def _evaluate_test_split(
    session: InferenceSession,
    model_name: str,
    images: ImageSubset,
    predictions: DatasetPredictions,
    dataset_name: str,
    sample_count: int,
) -> tuple[AccuracyMetrics, IndexArray]:
    """Return the test metrics, with robustness on `sample_count` images, and each predicted class index."""
    metrics, predicted = compute_metrics(predictions, session, images, dataset_name)

    subset = images.sample(sample_count)
    corruption_accuracies = compute_corruption_accuracies(session, subset, model_name)
    correct = predicted == images.labels
    clean_accuracy = float(correct[images.sample_indices(sample_count)].mean())
    metrics.robustness = float(np.mean(list(corruption_accuracies.values())))
    metrics.accuracy_under = {"clean": clean_accuracy, **corruption_accuracies}
    return metrics, predicted
