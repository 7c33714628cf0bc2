"""Merge the reports of several runs into one report."""

import os
from collections import Counter
from pathlib import Path

from plantcompress.errors import InputError
from plantcompress.formats.report import ModelResult, Report, get_stage_name
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.recipe.external_paths import find_project_directory, format_saved_path, get_home_directory
from plantcompress.recipe.schema import sanitize_name
from plantcompress.reporting.pairing import IncomparableRunsError, find_shared_images
from plantcompress.reporting.shared_images import add_paired_notes, restrict_report

MODEL_NAME_FIELDS = ("name", "parent", "teacher", "control")


def merge_runs(run_paths: list[Path], output_directory: Path | None) -> Report:
    """Return one report with the models of all `run_paths`, compared on the test images that they share.

    A stage name that occurs in several runs is prefixed with its run's directory name. Each model's `file`
    becomes relative to `output_directory`, or to the working directory if that is None.
    """
    directories = list(dict.fromkeys(RunDirectory(path).path.resolve() for path in run_paths))
    reports = [RunDirectory(directory).read_report() for directory in directories]
    _compare_on_shared_images(directories, reports)
    base_directory = (output_directory or Path()).resolve()
    shared_stage_names = _find_shared_stage_names(reports)

    merged = reports[0].model_copy(update={"models": [], "failures": []})
    for directory, prefix, report in zip(directories, _list_prefixes(directories), reports, strict=True):
        _prefix_model_names(report.models, shared_stage_names, prefix)
        for model in report.models:
            model.file = _rebase_path(model.file, directory, base_directory)
            if model.target_file:
                model.target_file = _rebase_path(model.target_file, directory, base_directory)
            if report.machine != merged.machine:
                model.notes.append(
                    f"Timed on another machine ({report.machine.processor}), so latencies are not comparable."
                )
        merged.models += report.models
        merged.failures += report.failures
    if len(reports) > 1:
        merged.recipe = " + ".join(dict.fromkeys(report.recipe for report in reports))
        merged.recipe_text = "".join(f"---\n{report.recipe_text}" for report in reports)
        merged.check = None
        merged.deliverable = None
        # The headline describes the last run's model.
        merged.target = reports[-1].target
    return merged


def _compare_on_shared_images(directories: list[Path], reports: list[Report]) -> None:
    """Add the paired tests to `reports`, and restrict them in place to their shared images and classes."""
    summaries = [report.data for report in reports]
    is_same_test_set = len({(data.test_fingerprint, *data.classes) for data in summaries}) == 1
    is_scored = all(model.correct for report in reports for model in report.models)
    if len(reports) == 1 or (is_same_test_set and not is_scored):
        return
    try:
        subsets = find_shared_images(summaries)
    except IncomparableRunsError as error:
        raise InputError(
            f"{' and '.join(map(str, directories))} cannot be merged: {error}. "
            "Run them with the same data and `split_seed`, or report each separately."
        ) from None
    add_paired_notes(reports, subsets)
    if not is_same_test_set:
        classes = sorted(set.intersection(*(set(data.classes) for data in summaries)))
        for report, subset in zip(reports, subsets, strict=True):
            restrict_report(report, subset, classes)


def _rebase_path(relative_path: str, run_directory: Path, base_directory: Path) -> str:
    """Return a file of `run_directory` relative to `base_directory`, or as an `external://` reference.

    The reference replaces a relative path that does not exist (another drive) or that names the user.
    """
    home_directory = get_home_directory().resolve()
    enters_home = run_directory.is_relative_to(home_directory) and not base_directory.is_relative_to(
        home_directory
    )
    if enters_home or run_directory.drive != base_directory.drive:
        prefix = format_saved_path(run_directory, base_directory, find_project_directory(base_directory))
        return f"{prefix}/{relative_path}"
    return Path(os.path.relpath(run_directory / relative_path, base_directory)).as_posix()


def _find_shared_stage_names(reports: list[Report]) -> set[str]:
    run_counts: Counter[str] = Counter()
    for report in reports:
        run_counts.update({get_stage_name(model.name) for model in report.models})
    return {stage_name for stage_name, run_count in run_counts.items() if run_count > 1}


def _list_prefixes(directories: list[Path]) -> list[str]:
    """Return each directory's sanitized name, with its 1-based position appended if it is not unique."""
    names = [sanitize_name(directory.name) for directory in directories]
    return [f"{name}-{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _prefix_model_names(models: list[ModelResult], stage_names: set[str], prefix: str) -> None:
    """Rename, in place, the models of `stage_names` and every reference to them."""
    renamed = {model.name for model in models if get_stage_name(model.name) in stage_names}
    for model in models:
        for field in MODEL_NAME_FIELDS:
            name = getattr(model, field)
            if name in renamed:
                setattr(model, field, f"{prefix}.{name}")
