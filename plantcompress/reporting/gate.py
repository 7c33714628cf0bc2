"""The regression gate behind the `check` command: a run against its budgets and a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from plantcompress.errors import InputError
from plantcompress.formats.report import DeviceTiming, ModelResult, Report
from plantcompress.recipe.schema import CheckSpec, ToleranceSpec
from plantcompress.reporting.baseline import ReportedRun, compare_with_baseline, open_run
from plantcompress.reporting.checks import (
    CheckResult,
    check_budget,
    check_budget_classes,
    check_budgets,
    check_model_files,
    check_not_constant,
)
from plantcompress.reporting.deliverable import get_deliverable_name, has_model
from plantcompress.reporting.stage_checks import check_stage_limits
from plantcompress.reporting.timings import add_timings

TimingsByFile = dict[Path, dict[str, DeviceTiming]]
"""The timing of each model name in each timing file."""


@dataclass(frozen=True)
class GateResults:
    """The results of the checks of a run by itself, and of its comparisons with baselines."""

    run_results: list[CheckResult]
    comparison_results: list[CheckResult] = field(default_factory=list)

    def list_all(self) -> list[CheckResult]:
        """Return the distinct results of both kinds."""
        return list(dict.fromkeys([*self.run_results, *self.comparison_results]))


def check_run(
    run_path: Path,
    overrides: CheckSpec,
    *,
    baseline_paths: Sequence[Path],
    tolerances: ToleranceSpec,
    timing_files: Sequence[Path] = (),
    target: str | None = None,
) -> GateResults:
    """Run every check that applies to the run at `run_path`.

    `overrides` applies to its `model`, or else to the run's deliverable, and takes precedence over the
    recipe's `check`. With `timing_files`, `max_latency_ms` bounds the latencies in those files instead of the
    report's. `target` is the target that the run must have been built for.
    """
    run = open_run(run_path)
    report = run.report
    baselines = [open_run(path) for path in baseline_paths]
    check_budget_classes(overrides, report.data.classes)
    model_name = overrides.model or get_deliverable_name(report)
    is_in_baseline = any(has_model(baseline.report, model_name) for baseline in baselines)
    # Any other unknown `--model` is an input error, which `Report.select` raises.
    if not has_model(report, model_name) and (is_in_baseline or not overrides.model):
        detail = "the model to check is missing from this run. Run the whole recipe, or name one with --model"
        return GateResults([CheckResult(model_name, "present", passed=False, detail=detail)])

    timings_by_file = {file: _read_device_timings(report, file) for file in timing_files}
    results = []
    if target is not None:
        detail = f"the run was built for {report.target}, and --target requires {target}"
        results.append(CheckResult(model_name, "target", report.target == target, detail))
    checked_models = report.select(model_name)
    for model in report.models:
        if model in checked_models:
            results += _check_model(run, model, overrides, timings_by_file)
        else:
            results += [result for result in _check_own_budgets(report, model) if not result.passed]
    results += _list_other_failures(report)

    comparison_results = []
    for baseline in baselines:
        comparison_results += compare_with_baseline(run, baseline, overrides.model, tolerances)
    return GateResults(results, comparison_results)


def _check_model(
    run: ReportedRun, model: ModelResult, overrides: CheckSpec, timings_by_file: TimingsByFile
) -> list[CheckResult]:
    budgets = _get_recipe_budgets(run.report, model).model_copy(
        update=overrides.model_dump(exclude_none=True)
    )
    classes = run.report.data.classes
    results = []
    if timings_by_file:
        results += _check_device_latencies(model, timings_by_file, budgets.max_latency_ms)
        budgets = budgets.model_copy(update={"max_latency_ms": None})
    results += check_budgets([model], budgets, classes)
    results += check_stage_limits(model)
    results += check_not_constant(model, classes)
    return results + check_model_files(run.directory, model)


def _check_own_budgets(report: Report, model: ModelResult) -> list[CheckResult]:
    """Check `model` against the budgets that the recipe sets for it."""
    budgets = _get_recipe_budgets(report, model)
    return check_budgets([model], budgets, report.data.classes) + check_stage_limits(model)


def _get_recipe_budgets(report: Report, model: ModelResult) -> CheckSpec:
    """Return the recipe's `check` if it applies to `model`, and else no budgets."""
    name = get_deliverable_name(report)
    if report.check and has_model(report, name) and model in report.select(name):
        return report.check
    return CheckSpec()


def _list_other_failures(report: Report) -> list[CheckResult]:
    """Return the entries of `report.failures` that the gate does not compute again."""
    recomputed_prefixes = tuple(
        f"{result.model}: {result.check}: "
        for model in report.models
        for result in _check_own_budgets(report, model)
    )
    failures = [failure for failure in report.failures if not failure.startswith(recomputed_prefixes)]
    return [CheckResult(report.recipe, "run", passed=False, detail=failure) for failure in failures]


def _read_device_timings(report: Report, timing_file: Path) -> dict[str, DeviceTiming]:
    """Return the timings in `timing_file` by model name, ignoring those already stored in `report`."""
    untimed_models = [model.model_copy(update={"devices": []}) for model in report.models]
    timed_report = add_timings(report.model_copy(update={"models": untimed_models}), [timing_file])
    return {model.name: model.devices[0] for model in timed_report.models if model.devices}


def _check_device_latencies(
    model: ModelResult, timings_by_file: TimingsByFile, max_latency_ms: float | None
) -> list[CheckResult]:
    if max_latency_ms is None:
        raise InputError(f'--timings requires a latency budget for "{model.name}". Add --max-latency-ms.')
    results = []
    for file, timings in timings_by_file.items():
        timing = timings.get(model.name)
        if timing is None:
            detail = f"{file} has no timing with this model's `sha256`"
            results.append(CheckResult(model.name, "max_latency_ms", passed=False, detail=detail))
        else:
            result = check_budget(model.name, "max_latency_ms", timing.latency_ms, max_latency_ms)
            results.append(replace(result, detail=f"{result.detail}, on {timing.machine}"))
    return results
