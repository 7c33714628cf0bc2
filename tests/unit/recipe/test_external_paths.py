"""A saved recipe names no directory outside the project, and still resolves."""

from pathlib import PureWindowsPath

import pytest
from helpers import write_recipe

from plantcompress.cache import clear_cache
from plantcompress.recipe.external_paths import find_project_directory, format_saved_path, is_path_reference
from plantcompress.recipe.paths import relativize_recipe_paths, resolve_recipe_paths

pytestmark = pytest.mark.usefixtures("isolated_cache")


def create_document(directory):
    return {
        "data": {"path": f"{directory}/leaves", "extra_tests": {"field": {"path": f"{directory}/field"}}},
        "stages": [
            {"load": {"factory": f"{directory}/a.py:f", "sweep": {"weights": [f"{directory}/a.pth"]}}}
        ],
    }


@pytest.mark.parametrize(("directory_name", "is_external"), [("project/data", False), ("alice/data", True)])
def test_saved_paths_resolve_to_the_originals(tmp_path, directory_name, is_external):
    (tmp_path / "project/.git").mkdir(parents=True)
    output_directory = tmp_path / "project/runs/first"
    document = create_document(tmp_path / directory_name)
    relativize_recipe_paths(document, output_directory)
    if is_external:
        assert "alice" not in str(document)
        assert "/data/" not in str(document)
    else:
        assert document == create_document("../../data")

    clear_cache()
    resolve_recipe_paths(document, output_directory)
    assert document == create_document(tmp_path / directory_name)


def test_working_directory_above_the_home_directory_is_no_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert find_project_directory(tmp_path / "runs/first") == tmp_path
    monkeypatch.setenv("HOME", str(tmp_path / "home/alice"))
    assert find_project_directory(tmp_path / "runs/first") == tmp_path / "runs/first"


def test_path_on_another_windows_drive_becomes_a_reference():
    project_directory = PureWindowsPath("C:/project")
    saved_path = format_saved_path(
        PureWindowsPath("D:/leaves"), project_directory / "runs", project_directory
    )
    assert is_path_reference(saved_path)


@pytest.mark.parametrize("text", ["data: {path: %s}", "defaults: {weights: %s}"])
def test_reference_from_another_machine_is_rejected_before_any_work(run_cli, tmp_path, text):
    reference = "external://0123abcd/leaves"
    recipe_file = write_recipe(tmp_path, text % f"'{reference}'" + "\nstages: [{train: {arch: leafnet}}]")
    error = run_cli("run", recipe_file, "--out", tmp_path / "out").get_input_error()
    assert reference in error
    assert "--data" in error
    assert not (tmp_path / "out").exists()
