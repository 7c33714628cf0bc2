"""Write results to an output directory atomically, file by file, without losing its previous contents."""

import filecmp
import shutil
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path

from plantcompress.cache import compute_digest, create_lock
from plantcompress.console import log_status
from plantcompress.errors import InputError
from plantcompress.formats.output_files import check_directory_writable
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory
from plantcompress.targets import TARGETS

FileContent = Path | str
"""A file to copy, or the text to write."""


def list_run_files(model_names: Iterable[str]) -> list[str]:
    """Return the relative path of every file that a run with `model_names` may write."""
    model_paths = [
        RunDirectory.get_relative_model_path(model_name, file_name)
        for model_name in model_names
        for file_name in ModelDirectory.FILE_NAMES
    ]
    return [*model_paths, *RunDirectory.FILE_NAMES]


def list_target_files(model_names: Iterable[str], target_name: str) -> list[str]:
    """Return the relative paths of the files that a target adds to the quantized models `model_names`."""
    return [
        RunDirectory.get_relative_model_path(model_name, file_name)
        for model_name in model_names
        for file_name in TARGETS[target_name].file_names
    ]


def list_report_files(report: Report) -> list[str]:
    """Return the relative path of every file that the run of `report` may have written."""
    # A model.tflite that the user exported into a model directory is not the run's.
    deployed_names = [model.name for model in report.models if model.target_file]
    target_paths = list_target_files(deployed_names, report.target)
    return list_run_files(model.name for model in report.models) + target_paths


def check_output_directory(
    output_directory: Path, recipe_name: str, relative_paths: Iterable[str]
) -> list[str]:
    """Return the relative paths that a previous run of `recipe_name` owns in `output_directory`.

    Raise InputError if writing `relative_paths` would fail, overwrite any other file or follow a
    symbolic link.
    """
    check_directory_writable(output_directory)
    owned_paths = _list_owned_paths(RunDirectory(output_directory), recipe_name)
    # An interrupted publish may have moved files into the directory before the report that lists them.
    was_interrupted = (output_directory / RunDirectory.STAGING_NAME).is_dir()
    written_paths = [*owned_paths, *relative_paths, RunDirectory.STAGING_NAME, RunDirectory.ARCHIVE_NAME]
    for relative_path in dict.fromkeys(written_paths):
        _check_no_symlink(output_directory, Path(relative_path))
        file = output_directory / relative_path
        if file.is_file() and relative_path not in owned_paths and not was_interrupted:
            raise InputError(
                f"{file} already exists, and no previous run wrote it. Choose another output directory."
            )
    for directory in {(output_directory / relative_path).parent for relative_path in written_paths}:
        check_directory_writable(directory)
    return owned_paths


def publish_files(output_directory: Path, recipe_name: str, files: Mapping[str, FileContent]) -> None:
    """Replace the results of `recipe_name` in `output_directory` with `files`, keyed by relative path.

    If any previous file would change or be removed, all previous files are first copied to
    `earlier/TIMESTAMP`. Unchanged files are not rewritten.
    """
    with create_lock(f"out-{compute_digest(output_directory.resolve())}"):
        owned_paths = check_output_directory(output_directory, recipe_name, files)
        existing_paths = {path for path in (*owned_paths, *files) if (output_directory / path).is_file()}
        changed_paths = [
            path
            for path, content in files.items()
            if path not in existing_paths or not _has_content(output_directory / path, content)
        ]
        stale_paths = existing_paths - files.keys()

        staging_directory = output_directory / RunDirectory.STAGING_NAME
        _clear_staging_directory(staging_directory)
        for path in changed_paths:
            _write_file(staging_directory / path, files[path])
        if stale_paths or existing_paths.intersection(changed_paths):
            _archive_files(output_directory, existing_paths)

        # The report is moved last, so that it never lists a file that has not been published.
        for path in sorted(changed_paths, key=lambda path: path == RunDirectory.REPORT_NAME):
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / path).replace(output_directory / path)
        for path in stale_paths:
            _remove_file_and_empty_parent(output_directory / path)
        shutil.rmtree(staging_directory, ignore_errors=True)


def _list_owned_paths(run: RunDirectory, recipe_name: str) -> list[str]:
    if not run.report_file.exists():
        return []
    previous_report = run.read_report()
    if previous_report.recipe != recipe_name:
        raise InputError(
            f'{run.path} contains the results of the recipe "{previous_report.recipe}", not "{recipe_name}". '
            "Choose another output directory."
        )
    return list_report_files(previous_report)


def _check_no_symlink(output_directory: Path, relative_path: Path) -> None:
    """Raise InputError if any component of `relative_path` is a symbolic link."""
    for prefix in (relative_path, *relative_path.parents[:-1]):
        if (output_directory / prefix).is_symlink():
            raise InputError(
                f"{output_directory / prefix} is a symbolic link, and results are never written through one. "
                "Choose another output directory."
            )


def _clear_staging_directory(staging_directory: Path) -> None:
    """Delete the contents but keep the directory, whose presence marks an interrupted publish."""
    if not staging_directory.exists():
        return
    for path in staging_directory.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _archive_files(output_directory: Path, relative_paths: Iterable[str]) -> None:
    timestamp = datetime.now().strftime("%Y-%m-%d-%H%M%S-%f")
    archive_directory = output_directory / RunDirectory.ARCHIVE_NAME / timestamp
    for path in relative_paths:
        _write_file(archive_directory / path, output_directory / path)
    log_status(f"Archived the previous results in {archive_directory}.")


def _has_content(file: Path, content: FileContent) -> bool:
    if isinstance(content, Path):
        return filecmp.cmp(file, content, shallow=False)
    return file.read_bytes() == content.encode()


def _write_file(file: Path, content: FileContent) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copyfile(content, file)
    else:
        file.write_bytes(content.encode())


def _remove_file_and_empty_parent(file: Path) -> None:
    file.unlink()
    if not any(file.parent.iterdir()):
        file.parent.rmdir()
