"""No command scores a model's training images, wherever its directory or the images were copied."""

import shutil
from pathlib import Path

import pytest
from helpers import write_recipe
from PIL import Image

import plantcompress
from plantcompress.data.splits import TRAIN
from plantcompress.data.training_record import read_training_record
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.pipeline.leakage import ABSENT_RECORD_NOTE

LOAD_RECIPE = """
data: {{path: {data}, image_size: 32, split_seed: 7, extra_tests: {{all: {{path: {extra_data}}}}}}}
stages:
  - load: {{name: loaded, weights: {weights}}}
  - train: {{name: probe, from: loaded, freeze: encoder, epochs: 1}}
"""


@pytest.fixture
def model_directory(run_directory, tmp_path) -> ModelDirectory:
    return ModelDirectory(shutil.copytree(run_directory / "models/student", tmp_path / "copied"))


@pytest.fixture(scope="module")
def mirrored_directory(dataset_directory, tmp_path_factory) -> Path:
    """A mirrored and re-encoded copy of every image of `dataset_directory`."""
    directory = tmp_path_factory.mktemp("mirrored")
    for file in dataset_directory.glob("*/*.jpg"):
        (directory / file.parent.name).mkdir(exist_ok=True)
        image = Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        image.save(directory / file.parent.name / file.name)
    return directory


def test_measure_scores_only_copies_of_the_test_images(
    run_cli, run_directory, model_directory, mirrored_directory
):
    arguments = ["measure", model_directory.path, "--data", mirrored_directory, "--json"]
    report = Report(**run_cli(*arguments).parse_json())
    assert report.data.counts == plantcompress.open_report(run_directory).data.counts
    assert ABSENT_RECORD_NOTE not in report.models[0].notes

    model_directory.training_record_file.unlink()
    result = run_cli(*arguments)
    assert ABSENT_RECORD_NOTE in result.parse_json()["models"][0]["notes"]
    assert ModelDirectory.TRAINING_RECORD_NAME in result.stderr


def test_load_keeps_the_recorded_splits_and_passes_on_its_training_images(
    model_directory, dataset_directory, mirrored_directory, tmp_path, capsys
):
    subset_directory = shutil.copytree(
        dataset_directory, tmp_path / "subset", ignore=shutil.ignore_patterns("000?.jpg")
    )
    recipe = LOAD_RECIPE.format(
        data=subset_directory, extra_data=mirrored_directory, weights=model_directory.path
    )
    report = plantcompress.run(write_recipe(tmp_path, recipe), out=tmp_path / "run")

    original = read_training_record(model_directory.training_record_file)
    continued = read_training_record(ModelDirectory(tmp_path / "run/models/probe").training_record_file)
    train_ids = original.image_ids[original.split_ids == TRAIN].tolist()
    assert continued.image_ids[continued.split_ids == TRAIN].tolist() == train_ids
    assert ABSENT_RECORD_NOTE not in report.model("probe").notes
    assert f"{len(train_ids)} images are not scored" in " ".join(capsys.readouterr().err.split())
