"""Restrict the reports of runs with different test sets to the images that they share."""

from collections.abc import Sequence

import numpy as np

from plantcompress.cache import compute_digest
from plantcompress.evaluation.statistics import compute_two_sided_p_value, compute_wilson_interval
from plantcompress.formats.bitset import encode_bitset
from plantcompress.formats.image_ids import decode_image_ids, encode_image_ids
from plantcompress.formats.report import AccuracyMetrics, DataSummary, ModelResult, Report
from plantcompress.reporting.deliverable import select_deliverable
from plantcompress.reporting.lineage import select_headline_model
from plantcompress.reporting.pairing import ScoredSubset, count_test_images, describe_unshared_images

# The fields of `AccuracyMetrics` that do not depend on the test images.
RUN_LEVEL_FIELDS = ("val_accuracy", "val_interval", "calibration_temperature", "extra_tests")


def add_paired_notes(reports: Sequence[Report], subsets: Sequence[ScoredSubset]) -> None:
    """Note on the deliverable of each later run how it compares with that of the first run."""
    reference = select_headline_model(reports[0])
    reference_correct = subsets[0].read_correct(reference)
    for report, subset in zip(reports[1:], subsets[1:], strict=True):
        for model in select_deliverable(report):
            correct = subset.read_correct(model)
            p_value = compute_two_sided_p_value(reference_correct, correct)
            model.notes.append(
                f"Accuracy is {100 * (correct.mean() - reference_correct.mean()):+z.2f} points from that of "
                f'"{reference.name}" in the first run, on {len(correct):,} shared test images '
                f"(McNemar's two-sided p = {p_value:.2g})."
            )


def restrict_report(report: Report, shared: ScoredSubset, classes: list[str]) -> None:
    """Restate `report` in place for its `shared` test images and for `classes`, which all runs have.

    Metrics that need more than per-image correctness are cleared. Notes give the results on other images.
    """
    deliverables = select_deliverable(report)
    class_to_index = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_to_index[name] for name in shared.class_names])
    for model in report.models:
        if model in deliverables:
            phrases = [
                f"Test metrics cover the {len(labels):,} images that all runs share, of this run's "
                f"{count_test_images(report.data):,}",
                *describe_unshared_images(model, shared, classes),
            ]
            model.notes.append(f"{'; '.join(phrases)}.")
        _restrict_model(model, shared.read_correct(model), labels, len(classes))
    report.data = _restrict_data(shared, labels, classes)


def _restrict_model(model: ModelResult, correct: np.ndarray, labels: np.ndarray, class_count: int) -> None:
    """Replace the test metrics of `model`. `correct` and `labels` have one element for each shared image."""
    class_recall = [
        float(correct[labels == label].mean()) if label in labels else None for label in range(class_count)
    ]
    recalls = [recall for recall in class_recall if recall is not None]
    metrics = AccuracyMetrics(
        accuracy=float(correct.mean()),
        accuracy_interval=compute_wilson_interval(correct),
        macro_recall=float(np.mean(recalls)),
        worst_class_recall=min(recalls),
        class_recall=class_recall,
        correct=encode_bitset(correct),
    )
    for field, value in metrics:
        if field not in RUN_LEVEL_FIELDS:
            setattr(model, field, value)
    model.embedding = []
    model.gain_over_control = None
    model.teacher_agreement = None


def _restrict_data(shared: ScoredSubset, labels: np.ndarray, classes: list[str]) -> DataSummary:
    data = shared.data
    class_indices = [data.classes.index(name) for name in classes]
    counts = {split: [counts[index] for index in class_indices] for split, counts in data.counts.items()}
    counts["test"] = np.bincount(labels, minlength=len(classes)).tolist()
    update: dict[str, object] = {"classes": classes, "counts": counts}
    if len(labels) < count_test_images(data):
        test_ids = encode_image_ids(decode_image_ids(data.test_ids)[shared.indices])
        update |= {"test_ids": test_ids, "test_fingerprint": compute_digest(test_ids), "fingerprint": None}
    return data.model_copy(update=update)
