"""A model's results by class: recall, precision and confusions, for every rendering."""

from collections import Counter
from dataclasses import dataclass

from plantcompress.formats.report import DataSummary, ModelResult

MAX_MATRIX_CLASSES = 40
UNKNOWN_CLASS_NAME = "a class that the data lacks"


@dataclass(frozen=True)
class ClassMetrics:
    """`recall` is None without test images, and `precision` if the class is never predicted."""

    name: str
    test_count: int
    recall: float | None
    precision: float | None


@dataclass(frozen=True)
class Confusion:
    """`count` of the `test_count` test images of the class `label` were predicted as `predicted`."""

    label: str
    predicted: str
    count: int
    test_count: int


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts by true class (rows) and predicted class. A last, extra column sums all other predictions."""

    classes: list[str]
    counts: list[list[int]]


def list_class_metrics(model: ModelResult, data: DataSummary) -> list[ClassMetrics]:
    """Return the metrics of each class of `data`, or nothing if `model` has none.

    Precision comes from the confusion counts, which every stored report has.
    """
    predicted_counts: Counter[int] = Counter()
    correct_counts = {}
    for true_index, predicted_index, count in model.confusion:
        predicted_counts[predicted_index] += count
        if true_index == predicted_index:
            correct_counts[true_index] = count
    metrics = []
    records = zip(data.classes, data.counts.get("test", []), model.class_recall, strict=False)
    for index, (name, test_count, recall) in enumerate(records):
        precision = (
            correct_counts.get(index, 0) / predicted_counts[index] if predicted_counts[index] else None
        )
        metrics.append(ClassMetrics(name, test_count, recall, precision))
    return metrics


def rank_tested_classes(model: ModelResult, data: DataSummary) -> list[ClassMetrics]:
    """Return the classes that have test images, from the lowest recall to the highest."""
    tested = [metrics for metrics in list_class_metrics(model, data) if metrics.recall is not None]
    return sorted(tested, key=lambda metrics: (metrics.recall, metrics.name))


def find_majority_class(data: DataSummary) -> tuple[str, float] | None:
    """Return the commonest class of the test split and the accuracy of always predicting it."""
    counts = data.counts.get("test", [])
    if not any(counts):
        return None
    return data.classes[counts.index(max(counts))], max(counts) / sum(counts)


def list_confusions(model: ModelResult, data: DataSummary) -> list[Confusion]:
    """Return the pairs of a true class and another predicted class, the commonest first."""
    names = [*data.classes, UNKNOWN_CLASS_NAME]
    return [
        Confusion(names[true_index], names[predicted_index], count, data.counts["test"][true_index])
        for true_index, predicted_index, count in _rank_errors(model)
    ]


def build_confusion_matrix(model: ModelResult, data: DataSummary) -> ConfusionMatrix | None:
    """Return the matrix of all classes or, above `MAX_MATRIX_CLASSES`, those of the commonest confusions."""
    if not model.confusion:
        return None
    confused_indices = [index for *pair, _ in _rank_errors(model) for index in pair if index >= 0]
    ranked_indices = list(dict.fromkeys([*confused_indices, *range(len(data.classes))]))
    indices = sorted(ranked_indices[:MAX_MATRIX_CLASSES])
    positions = {index: position for position, index in enumerate(indices)}
    counts = [[0] * (len(indices) + 1) for _ in indices]
    for true_index, predicted_index, count in model.confusion:
        if true_index in positions:
            counts[positions[true_index]][positions.get(predicted_index, -1)] += count
    return ConfusionMatrix([data.classes[index] for index in indices], counts)


def _rank_errors(model: ModelResult) -> list[tuple[int, int, int]]:
    errors = [entry for entry in model.confusion if entry[0] != entry[1]]
    return sorted(errors, key=lambda entry: -entry[2])
