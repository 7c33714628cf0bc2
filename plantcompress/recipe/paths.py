"""Locate the built-in recipes, and convert the paths in a recipe between relative and absolute."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from plantcompress.errors import InputError
from plantcompress.recipe.external_paths import (
    find_project_directory,
    format_saved_path,
    is_path_reference,
    resolve_path_reference,
)
from plantcompress.recipe.schema import DataSpec, ExtraTestSpec, LoadSpec, Spec
from plantcompress.recipe.stage_table import STAGES

SYNTHETIC_DATASETS = ("synthetic", "synthetic-field")
BUILTIN_DATASETS = (*SYNTHETIC_DATASETS, "plantvillage")

PathConverter = Callable[[str], str]


def list_builtin_recipes() -> dict[str, Path]:
    """Return the file of each built-in recipe by name, in sorted order."""
    package_directory = Path(__file__).parents[1]
    # A wheel has the recipes inside the package; a source checkout has them next to it.
    directory = package_directory / "recipes"
    if not directory.is_dir():
        directory = package_directory.parent / "recipes"
    return {file.stem: file for file in sorted(directory.glob("*.yaml"))}


def resolve_path(text: str, base_directory: Path) -> str:
    """Return the path `text` as an absolute path, with `~` expanded and symbolic links preserved.

    The name of a built-in dataset is returned unchanged, unless `base_directory` has such a subdirectory.
    So is an `external://` reference from another machine, which `check_paths_resolved` rejects.
    """
    if is_path_reference(text):
        return resolve_path_reference(text)
    path = os.path.abspath(base_directory / os.path.expanduser(text))  # noqa: PTH100, PTH111
    if text in BUILTIN_DATASETS and not Path(path).is_dir():
        return text
    return path


def check_paths_resolved(values: dict[str, Any], spec_type: type[Spec], source_location: str) -> None:
    """Raise `InputError` if a path in `values`, a `spec_type`, is still an `external://` reference."""

    def check_path(text: str) -> str:
        if is_path_reference(text):
            raise InputError(
                f"{source_location}: {text} was outside the project, and this cache has no record of its "
                "location. Give the path with --data or --set, or replace it in the recipe."
            )
        return text

    _convert_spec_paths(values, spec_type, check_path)


def resolve_spec_paths(values: dict[str, Any], spec_type: type[Spec], base_directory: Path) -> None:
    """Make the paths in `values`, an unvalidated `spec_type`, absolute. Modifies `values` in place."""
    _convert_spec_paths(values, spec_type, partial(resolve_path, base_directory=base_directory))


def resolve_recipe_paths(document: dict[str, Any], base_directory: Path) -> None:
    """Make every path in a recipe absolute. Modifies `document` in place."""
    _convert_recipe_paths(document, partial(resolve_path, base_directory=base_directory))


def relativize_recipe_paths(document: dict[str, Any], output_directory: Path) -> None:
    """Convert every path in a recipe with `format_saved_path`. Modifies `document` in place."""
    project_directory = find_project_directory(output_directory)

    def relativize_path(text: str) -> str:
        if not Path(text).is_absolute():  # The name of a built-in dataset or of a hub repository.
            return text
        return format_saved_path(Path(text), output_directory, project_directory)

    _convert_recipe_paths(document, relativize_path)


def _convert_recipe_paths(document: dict[str, Any], convert_path: PathConverter) -> None:
    """Values of the wrong type are skipped here and below: validation reports them with their location."""
    _convert_spec_paths(document.get("data"), DataSpec, convert_path)
    # The path keys of `load` include those of every other stage.
    _convert_spec_paths(document.get("defaults"), LoadSpec, convert_path)
    stages = document.get("stages")
    if not isinstance(stages, list):
        return
    for stage in stages:
        if not isinstance(stage, dict):
            continue
        for kind, values in stage.items():
            if kind in STAGES:
                _convert_spec_paths(values, STAGES[kind].spec, convert_path)


def _convert_spec_paths(values: Any, spec_type: type[Spec], convert_path: PathConverter) -> None:
    if not isinstance(values, dict):
        return
    for key in spec_type.path_keys:
        if key in values:
            values[key] = _convert_value(values[key], convert_path)
    extra_tests = values.get("extra_tests")
    if isinstance(extra_tests, dict):
        for test_values in extra_tests.values():
            _convert_spec_paths(test_values, ExtraTestSpec, convert_path)
    _convert_sweep_paths(values.get("sweep"), spec_type, convert_path)


def _convert_sweep_paths(sweep: Any, spec_type: type[Spec], convert_path: PathConverter) -> None:
    if isinstance(sweep, list):
        for branch in sweep:
            _convert_spec_paths(branch, spec_type, convert_path)
    elif isinstance(sweep, dict):
        for key in spec_type.path_keys:
            if isinstance(sweep.get(key), list):
                sweep[key] = [_convert_value(item, convert_path) for item in sweep[key]]


def _convert_value(value: Any, convert_path: PathConverter) -> Any:
    # YAML parses a directory name such as 2024 as a number.
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return convert_path(str(value))
    return value
