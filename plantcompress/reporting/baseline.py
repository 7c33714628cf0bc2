"""Save a run as a baseline, and check a later run for regressions against it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from plantcompress.cache import compute_sha256
from plantcompress.console import log_warning
from plantcompress.errors import InputError
from plantcompress.formats.bitset import BoolArray, decode_bitset
from plantcompress.formats.publishing import FileContent, publish_files
from plantcompress.formats.report import ModelResult, Report, get_stage_name
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.recipe.schema import ToleranceSpec
from plantcompress.reporting.checks import EPSILON, CheckResult, check_model_files
from plantcompress.reporting.deliverable import get_deliverable_name, has_model, select_deliverable
from plantcompress.reporting.pairing import (
    IncomparableRunsError,
    ScoredSubset,
    count_test_images,
    describe_unshared_images,
    find_shared_images,
    list_test_classes,
    require_enough_images,
)
from plantcompress.reporting.regression import (
    check_slowdown,
    compare_costs,
    compare_predictions,
    measure_latency_ratio,
)

# Without `max_slowdown`, latency may double: more than any noise of the interleaved benchmark.
DEFAULT_MAX_SLOWDOWN = 1.0
# Fields that only the rendered report reads.
UNSAVED_MODEL_FIELDS = ("embedding", "history", "confusion", "reliability", "coverage_curve")


@dataclass(frozen=True)
class ReportedRun:
    """A run or baseline directory with its report."""

    directory: RunDirectory
    report: Report

    def get_onnx_file(self, model: ModelResult) -> Path:
        """Return the ONNX file of `model`. Raise `InputError` if it is missing."""
        file = self.directory.get_model_directory(model.name).onnx_file
        if not file.is_file():
            raise InputError(f"{file} is missing. Repeat the run that wrote it.")
        return file


def open_run(path: Path) -> ReportedRun:
    """Read the report of the run or baseline at `path`."""
    directory = RunDirectory(path)
    return ReportedRun(directory, directory.read_report())


def find_replaced_baseline(output_directory: Path) -> Path | None:
    """Return `output_directory` if it holds a baseline. Raise `InputError` if it holds a run."""
    non_baseline_names = set(RunDirectory.FILE_NAMES) - {RunDirectory.REPORT_NAME}
    if any((output_directory / name).exists() for name in non_baseline_names):
        raise InputError(
            f"{output_directory} contains a run or a rendered report. "
            "Choose a separate directory for the baseline."
        )
    return output_directory if (output_directory / RunDirectory.REPORT_NAME).is_file() else None


def publish_baseline(output_directory: Path, run_path: Path, model_name: str | None) -> None:
    """Write the ONNX files of `model_name`, by default the deliverable, and a minimal report."""
    run = open_run(run_path)
    model_name = model_name or get_deliverable_name(run.report)
    files: dict[str, FileContent] = {}
    models = []
    for model in run.report.select(model_name):
        files[RunDirectory.get_relative_model_path(model.name)] = run.get_onnx_file(model)
        models.append(model.model_copy(update={field: [] for field in UNSAVED_MODEL_FIELDS}))
    baseline_report = run.report.model_copy(
        update={"models": models, "deliverable": model_name, "recipe_text": "", "check": None, "failures": []}
    )
    files[RunDirectory.REPORT_NAME] = baseline_report.model_dump_json(indent=1) + "\n"
    # The recipe that updates a model may have another name than the one that trained it.
    replaced_path = find_replaced_baseline(output_directory)
    owner_name = open_run(replaced_path).report.recipe if replaced_path else run.report.recipe
    publish_files(output_directory, owner_name, files)


def compare_with_baseline(
    run: ReportedRun, baseline: ReportedRun, model_name: str | None, tolerances: ToleranceSpec
) -> list[CheckResult]:
    """Compare `model_name` of `run`, by default its deliverable, with the baseline.

    The reference is the baseline's `model_name` if it has one, and else its deliverable, whatever the name.
    Without `model_name`, all other models that both have are compared too.
    """
    checked_models = run.report.select(model_name or get_deliverable_name(run.report))
    if model_name and has_model(baseline.report, model_name):
        reference_models = baseline.report.select(model_name)
    else:
        reference_models = select_deliverable(baseline.report)
    baseline_models = {model.name: model for model in baseline.report.models}

    results = []
    for model in run.report.models:
        if model in checked_models:
            baseline_model = _select_reference(model, reference_models)
            results += _compare_models(run, model, baseline, baseline_model, tolerances)
        elif model_name is None and model.name in baseline_models:
            results += _compare_models(run, model, baseline, baseline_models[model.name], tolerances)
    if get_stage_name(reference_models[0].name) == get_stage_name(checked_models[0].name):
        missing_names = {model.name for model in reference_models} - {model.name for model in checked_models}
        detail = "the model is in the baseline but missing from this run"
        results += [CheckResult(name, "present", False, detail) for name in sorted(missing_names)]
    return results


def _select_reference(model: ModelResult, reference_models: list[ModelResult]) -> ModelResult:
    """Return the reference model of the same sweep branch as `model`, or else the most accurate one."""

    def get_branch_suffix(name: str) -> str:
        return name.removeprefix(get_stage_name(name))

    def compute_rank(reference: ModelResult) -> tuple[bool, float]:
        return get_branch_suffix(reference.name) == get_branch_suffix(model.name), reference.accuracy or 0

    return max(reference_models, key=compute_rank)


def _compare_models(
    run: ReportedRun,
    model: ModelResult,
    baseline: ReportedRun,
    baseline_model: ModelResult,
    tolerances: ToleranceSpec,
) -> list[CheckResult]:
    file_failures = check_model_files(run.directory, model)
    results = compare_costs(baseline_model, model, tolerances.max_size_increase)
    try:
        results += _compare_test_results(run, model, baseline, baseline_model, tolerances)
    except IncomparableRunsError as error:
        detail = f"accuracy cannot be compared: {error}. Keep the baseline's test images and `split_seed`"
        results.append(CheckResult(model.name, "test set", passed=False, detail=detail))
    if not file_failures:
        results += _compare_latency(run, model, baseline, baseline_model, tolerances.max_slowdown)
    if baseline_model.name != model.name:
        suffix = f', against "{baseline_model.name}" of the baseline'
        results = [replace(result, detail=result.detail + suffix) for result in results]
    return [*file_failures, *results]


def _compare_test_results(
    run: ReportedRun,
    model: ModelResult,
    baseline: ReportedRun,
    baseline_model: ModelResult,
    tolerances: ToleranceSpec,
) -> list[CheckResult]:
    """Compare accuracy and class recall on the shared test images, and list the other images apart."""
    for owner, owner_model in ((baseline, baseline_model), (run, model)):
        if not owner_model.correct:
            raise InputError(
                f'{owner.directory.path}: "{owner_model.name}" has no per-image results (`correct`). '
                "Repeat the run that wrote it."
            )
    all_correct = decode_bitset(model.correct, count_test_images(run.report.data))
    if abs(all_correct.mean() - (model.accuracy or 0)) > EPSILON:
        detail = "`accuracy` does not match the per-image results (`correct`)"
        return [CheckResult(model.name, "accuracy", passed=False, detail=detail)]

    shared, baseline_correct, origin = _pair_test_images(run, baseline, baseline_model)
    results = compare_predictions(
        model.name,
        baseline_correct=baseline_correct,
        correct=shared.read_correct(model),
        class_names=shared.class_names,
        tolerances=tolerances,
    )
    baseline_data = baseline.report.data
    if baseline_data.test_fingerprint != run.report.data.test_fingerprint:
        phrases = [origin, *describe_unshared_images(model, shared, baseline_data.classes)]
        results.append(CheckResult(model.name, "test set", passed=True, detail="; ".join(phrases)))
    untested_classes = sorted(set(list_test_classes(baseline_data)) - set(list_test_classes(shared.data)))
    if untested_classes:
        names = ", ".join(f'"{name}"' for name in untested_classes)
        detail = f"the run has no test images of the baseline's classes {names}"
        results.append(CheckResult(model.name, "classes", passed=False, detail=detail))
    return results


def _pair_test_images(
    run: ReportedRun, baseline: ReportedRun, baseline_model: ModelResult
) -> tuple[ScoredSubset, BoolArray, str]:
    """Return the run's images to compare on, the baseline's result for each, and their description."""
    data = run.report.data
    baseline_data = baseline.report.data
    baseline_count = count_test_images(baseline_data)
    if baseline_data.test_ids or not data.test_ids or baseline_data.test_fingerprint == data.test_fingerprint:
        baseline_shared, shared = find_shared_images([baseline_data, data])
        origin = f"compared on the {len(shared.indices):,} shared of the baseline's {baseline_count:,} images"
        return shared, baseline_shared.read_correct(baseline_model), origin

    # Imported here so that only this case loads ONNX Runtime and the image readers.
    from plantcompress.reporting.rescoring import score_on_run_images

    shared = ScoredSubset(data, np.flatnonzero(np.isin(list_test_classes(data), baseline_data.classes)))
    require_enough_images(len(shared.indices), baseline_count)
    origin = f"the baseline was scored again on this run's {len(shared.indices):,} images of its classes"
    return shared, score_on_run_images(baseline.get_onnx_file(baseline_model), run.directory, shared), origin


def _compare_latency(
    run: ReportedRun,
    model: ModelResult,
    baseline: ReportedRun,
    baseline_model: ModelResult,
    max_slowdown: float | None,
) -> list[CheckResult]:
    """Benchmark both ONNX files. Without `max_slowdown`, a missing or an identical file is not run."""
    if max_slowdown is None:
        max_slowdown = DEFAULT_MAX_SLOWDOWN
        baseline_file = baseline.directory.get_model_directory(baseline_model.name).onnx_file
        if not baseline_file.is_file():
            log_warning(f"Latency is not compared: {baseline_file} is missing.")
            return []
        if compute_sha256(baseline_file) == model.sha256:
            return [check_slowdown(model.name, 1, max_slowdown)]
    latency_ratio = measure_latency_ratio(baseline.get_onnx_file(baseline_model), run.get_onnx_file(model))
    return [check_slowdown(model.name, latency_ratio, max_slowdown)]
