"""Check models against absolute limits: budgets, and the hash of the measured file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from plantcompress.cache import compute_sha256
from plantcompress.errors import MAX_LISTED_CHOICES, check_classes_known
from plantcompress.formats.report import ModelResult
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.recipe.schema import CheckSpec
from plantcompress.reporting.number_formats import format_milliseconds, format_number, format_percent

EPSILON = 1e-9
"""Absorbs floating-point error, so that a value equal to its limit passes."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check of one model. `check` is a stable identifier; `detail` is for display."""

    model: str
    check: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{self.model}: {self.check}: {self.detail}"


@dataclass(frozen=True)
class Budget:
    """A bound on `metric`, a field of `ModelResult`."""

    metric: str
    format_value: Callable[[Any], str]
    is_lower_bound: bool = False


BUDGETS = {
    "min_accuracy": Budget("accuracy", format_percent, is_lower_bound=True),
    "max_size": Budget("size_bytes", "{:,} bytes".format),
    "max_ram": Budget("ram_bytes", "{:,} bytes".format),
    "max_gflops": Budget("gflops", lambda gflops: format_number(gflops, " GFLOPs")),
    "max_latency_ms": Budget("latency_ms", format_milliseconds),
}


def check_budget(model_name: str, budget_key: str, value: float | None, limit: float) -> CheckResult:
    """Compare `value` with `limit` under `BUDGETS[budget_key]`. An unmeasured value (None) fails."""
    budget = BUDGETS[budget_key]
    if value is None:
        return CheckResult(model_name, budget_key, passed=False, detail=f"{budget.metric} was not measured")
    if budget.is_lower_bound:
        passed = limit - value <= EPSILON
        relation = "meets" if passed else "is below"
    else:
        passed = value - limit <= EPSILON
        relation = "meets" if passed else "is above"
    detail = (
        f"{budget.metric} {budget.format_value(value)} {relation} `{budget_key}` {budget.format_value(limit)}"
    )
    return CheckResult(model_name, budget_key, passed, detail)


def check_budgets(models: list[ModelResult], budgets: CheckSpec, classes: list[str]) -> list[CheckResult]:
    """Return a result for each of `models` and each limit that `budgets` sets. `classes` are the data's."""
    limits = budgets.model_dump(exclude_none=True)
    results = []
    for model in models:
        for budget_key, budget in BUDGETS.items():
            if budget_key in limits:
                value = getattr(model, budget.metric)
                results.append(check_budget(model.name, budget_key, value, limits[budget_key]))
        if budgets.min_class_recall is not None:
            results.append(_check_class_recall(model, budgets.min_class_recall, classes))
    return results


def check_budget_classes(budgets: CheckSpec | None, classes: list[str]) -> None:
    """Raise `InputError` if `min_class_recall` names a class that is not in `classes`."""
    if budgets and isinstance(budgets.min_class_recall, dict):
        check_classes_known(list(budgets.min_class_recall), classes, "`min_class_recall`: the data")


def check_model_files(run: RunDirectory, model: ModelResult) -> list[CheckResult]:
    """Return a failure for the ONNX file or the deployed file that is missing or not the measured one."""
    model_directory = run.get_model_directory(model.name)
    expected_digests = {model_directory.onnx_file: model.sha256}
    if model.target_file:
        # Only the name is used, because the path in an untrusted report may point anywhere.
        expected_digests[model_directory.path / PurePosixPath(model.target_file).name] = model.target_sha256
    results = []
    for file, expected_digest in expected_digests.items():
        if not file.is_file():
            results.append(CheckResult(model.name, "present", passed=False, detail=f"{file} is missing"))
        elif compute_sha256(file) != expected_digest:
            detail = f"{file} has changed since it was measured"
            results.append(CheckResult(model.name, "present", passed=False, detail=detail))
    return results


def check_not_constant(model: ModelResult, classes: list[str]) -> list[CheckResult]:
    """Return a failure if `model` predicts one class for a test split of several, and else nothing."""
    true_labels = {true_label for true_label, _, _ in model.confusion}
    predicted_labels = {predicted_label for _, predicted_label, _ in model.confusion}
    if len(true_labels) < 2 or len(predicted_labels) > 1:
        return []
    names = _join_phrases([f'"{classes[label]}"' for label in sorted(true_labels - predicted_labels)])
    detail = f"the model predicts the same class for every test image, so recall is 0% for {names}"
    return [CheckResult(model.name, "class_collapse", passed=False, detail=detail)]


def _check_class_recall(
    model: ModelResult, floors: float | dict[str, float], classes: list[str]
) -> CheckResult:
    """Check one floor for every tested class, or the floors of the named classes. Name those that miss."""
    recalls = dict(zip(classes, model.class_recall, strict=False))
    if not isinstance(floors, dict):
        floors = {name: floors for name, recall in recalls.items() if recall is not None}
    if not recalls:
        return CheckResult(model.name, "min_class_recall", passed=False, detail="recall was not measured")
    misses = []
    for name, floor in sorted(floors.items(), key=lambda item: recalls.get(item[0]) or 0):
        recall = recalls.get(name)
        if recall is None:
            misses.append(f'"{name}" has no test images')
        elif floor - recall > EPSILON:
            misses.append(f'recall {format_percent(recall)} of "{name}" is below {format_percent(floor)}')
    detail = _join_phrases(misses) or "every class meets its `min_class_recall`"
    return CheckResult(model.name, "min_class_recall", passed=not misses, detail=detail)


def _join_phrases(phrases: list[str]) -> str:
    omitted_count = len(phrases) - MAX_LISTED_CHOICES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(phrases[:MAX_LISTED_CHOICES]) + suffix
