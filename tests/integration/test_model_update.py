"""The job of docs/updating.md: add images and a rare class to a deployed model, and pass the gate."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from helpers import write_recipe, write_test_images

import plantcompress
from plantcompress.data.synthetic import write_synthetic_dataset
from plantcompress.formats.run_directory import RunDirectory

NEW_CLASS = "anthracnose"  # It sorts before the old classes, but its output follows theirs.


@pytest.fixture(scope="module")
def grown_directory(tmp_path_factory):
    """The images of `dataset_directory`, 10 more of each class, and a new class of 20."""
    directory = tmp_path_factory.mktemp("grown") / "leaves"
    write_synthetic_dataset(directory, images_per_class=90)
    write_test_images(directory, [NEW_CLASS], count=20)
    return directory


@pytest.fixture
def run_update(run_cli, run_directory, grown_directory, tmp_path):
    """A function that loads the shared run's int8 model on the grown data, and runs the given stages."""
    shutil.copytree(run_directory / "models/int8", tmp_path / "deployed")

    def run_stages(output_name, *stages):
        load_stage = {"load": {"name": "deployed", "weights": "deployed"}}
        document = {"data": {"path": str(grown_directory), "image_size": 32}, "stages": [load_stage, *stages]}
        return run_cli("run", write_recipe(tmp_path, json.dumps(document)), "--out", tmp_path / output_name)

    return run_stages


def test_update_passes_the_gate_and_a_damaged_model_fails_it(run_cli, run_update, run_directory, tmp_path):
    baseline = tmp_path / "baseline"
    assert run_cli("check", run_directory, "--save-baseline", baseline).exit_code == 0
    train_stage = {"train": {"name": "updated", "from": "deployed"}}

    result = run_update("update", train_stage, {"quantize": {"name": "int8", "max_drop": 0.1}})

    assert result.exit_code == 0, result
    first_report = plantcompress.open_report(run_directory)
    report = plantcompress.open_report(tmp_path / "update")
    new_class_index = report.data.classes.index(NEW_CLASS)
    assert report.model("deployed").class_recall[new_class_index] == 0
    assert report.model("int8").class_recall[new_class_index] > 0.5
    metadata = RunDirectory(tmp_path / "update").get_model_directory("int8").read_metadata()
    assert metadata.classes == [*first_report.data.classes, NEW_CLASS]
    result = run_cli("check", tmp_path / "update", "--baseline", baseline)
    assert result.exit_code == 0, result

    damage_stage = {"prune": {"name": "int8", "ratio": 0.9, "round_to": 2, "epochs": 0, "max_drop": 0.1}}
    result = run_update("damaged", train_stage, damage_stage)

    assert result.exit_code == 1, result
    report = plantcompress.open_report(tmp_path / "damaged")
    collapsed_classes = report.model("int8").collapsed_classes
    assert len(collapsed_classes) >= 2
    assert len(report.failures) == 1 + len(collapsed_classes)  # The other failure is `max_drop`.
    assert all(collapsed_class.name in result.stderr for collapsed_class in collapsed_classes)

    # The gate must find the damage itself, from the comparison with the baseline.
    damage_stage["prune"] |= {"max_drop": None, "allow_collapse": True}
    assert run_update("damaged", train_stage, damage_stage).exit_code == 0
    result = run_cli("check", tmp_path / "damaged", "--baseline", baseline, "--junit", tmp_path / "junit.xml")

    assert result.exit_code == 1
    failed_cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert {"accuracy", "class recall"} <= {case.get("name") for case in failed_cases}


def test_pruning_without_fine_tuning_is_checked_after_the_stage_that_trains_it(run_update, tmp_path):
    train_stage = {"train": {"name": "updated", "from": "deployed", "epochs": 1}}
    prune_stage = {"prune": {"name": "slim", "ratio": 0.9, "round_to": 2, "epochs": 0}}
    retrain_stage = {"train": {"name": "retrained", "from": "slim", "epochs": 1, "lr": 1e-6}}

    run_update("slim", train_stage, prune_stage, retrain_stage)

    report = plantcompress.open_report(tmp_path / "slim")
    assert report.model("slim").collapsed_classes == []
    assert report.model("retrained").collapsed_classes


def test_compressing_a_model_that_lacks_a_class_is_an_input_error(run_update):
    assert NEW_CLASS in run_update("update", {"quantize": {}}).get_input_error()
