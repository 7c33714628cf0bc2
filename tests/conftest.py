"""Fixtures shared by the unit and integration tests."""

import gc
import os
from pathlib import Path

import pytest
from helpers import CliResult, write_recipe

import plantcompress
from plantcompress.cli.main import main
from plantcompress.data.synthetic import write_synthetic_dataset

GC_ALLOCATION_THRESHOLD = 100_000
RECIPE_TEMPLATE = """
name: tiny
data: {{path: {dataset_directory}, image_size: 32}}
stages:
  - train:    {{name: teacher, arch: leafnet, width: 0.5, epochs: 10}}
  - distill:  {{name: student, arch: leafnet, width: 0.4, epochs: 8, views: 2, control: true}}
  - prune:    {{name: pruned, teacher: teacher, ratio: 0.4, epochs: 2, views: 2}}
  - quantize: {{name: int8, max_drop: 0.1}}
"""


def pytest_configure():
    """Limit each pytest-xdist worker to one thread, and collect garbage less often, as the CLI does."""
    os.environ["OMP_NUM_THREADS"] = "1"
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


@pytest.fixture(scope="session", autouse=True)
def shared_directory(tmp_path_factory) -> Path:
    """A temporary directory that all pytest-xdist workers share.

    It holds the cache, unless `PLANTCOMPRESS_TEST_CACHE` names a cache to reuse between pytest invocations.
    """
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    cache_directory = Path(os.environ.get("PLANTCOMPRESS_TEST_CACHE") or directory / "cache")
    os.environ["PLANTCOMPRESS_CACHE"] = str(cache_directory.absolute())
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("GITHUB_STEP_SUMMARY", None)
    return directory


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch) -> Path:
    """An empty cache that only this test uses."""
    cache_directory = tmp_path / "cache"
    monkeypatch.setenv("PLANTCOMPRESS_CACHE", str(cache_directory))
    return cache_directory


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory) -> Path:
    """The synthetic leaf dataset, with one directory of 80 images per class."""
    directory = tmp_path_factory.mktemp("data") / "leaves"
    write_synthetic_dataset(directory, images_per_class=80)
    return directory


@pytest.fixture
def run_cli(capsys):
    """A function that runs the CLI in this process and returns a `CliResult`."""

    def run_arguments(*arguments) -> CliResult:
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return CliResult(exit_code=exit_info.value.code, stdout=output.out, stderr=output.err)

    return run_arguments


@pytest.fixture(scope="session")
def recipe_file(dataset_directory, tmp_path_factory) -> Path:
    """A recipe that trains, distills, prunes and quantizes small models."""
    recipe_text = RECIPE_TEMPLATE.format(dataset_directory=dataset_directory)
    return write_recipe(tmp_path_factory.mktemp("recipe"), recipe_text)


@pytest.fixture(scope="session")
def run_directory(recipe_file, tmp_path_factory) -> Path:
    """A completed run of `recipe_file`. A test must copy it before modifying it."""
    output_directory = tmp_path_factory.mktemp("runs") / "tiny"
    plantcompress.run(recipe_file, out=output_directory)
    return output_directory
