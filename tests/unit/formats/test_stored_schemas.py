"""The schemas of `report.json` and `model.json`, and the directories that contain them."""

import json

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT

from plantcompress.errors import InputError
from plantcompress.formats.bitset import decode_bitset, encode_bitset
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory, find_model_file

STORED_RUN = RunDirectory(REPOSITORY_ROOT / "tests/stored/format-1")


def test_bitset_is_stored_most_significant_bit_first():
    bits = np.array([1, 0, 0, 0, 0, 0, 1, 1, 1], dtype=bool)
    assert encode_bitset(bits) == "g4A="
    assert np.array_equal(decode_bitset("g4A=", count=9), bits)


def test_int4_layers_are_stored_as_narrow_layers(tmp_path):
    metadata = STORED_RUN.get_model_directory("int8").read_metadata()
    directory = ModelDirectory(tmp_path)
    directory.write_metadata(metadata.model_copy(update={"int4_layers": ["0.weight"]}))

    document = json.loads(directory.metadata_file.read_text("utf-8"))
    assert document["narrow_layers"] == ["0.weight"]
    assert "int4_layers" not in document
    assert directory.read_metadata().int4_layers == ["0.weight"]


@pytest.mark.parametrize(("key", "value"), [("format", 2), ("models", []), ("recipe", None)])
def test_invalid_report_is_rejected_with_the_field_name(run_cli, tmp_path, key, value):
    document = json.loads(STORED_RUN.report_file.read_text("utf-8")) | {key: value}
    report_file = tmp_path / "report.json"
    report_file.write_text(json.dumps(document))

    message = run_cli("report", tmp_path).get_input_error()
    assert str(report_file) in message
    assert key in message.replace(str(report_file), "")


def test_directory_without_a_report_is_rejected(tmp_path):
    assert not RunDirectory(tmp_path).has_report()
    with pytest.raises(InputError, match=r"report\.json"):
        RunDirectory(tmp_path).read_report()


def test_report_file_identifies_its_run_directory():
    run = RunDirectory(STORED_RUN.report_file)
    assert run.read_report() == STORED_RUN.read_report()
    assert run.get_model_directory("int8").get_run_directory().path == STORED_RUN.path


def test_model_argument_is_a_file_or_a_model_directory_but_not_a_run():
    directory = STORED_RUN.get_model_directory("int8")
    assert find_model_file(directory.path) == directory.onnx_file
    assert find_model_file(directory.onnx_file) == directory.onnx_file
    with pytest.raises(InputError, match="int8"):
        find_model_file(STORED_RUN.path)


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [
        (None, ["int8--ratio-0.25", "int8--ratio-0.5"]),
        ("pruned", ["pruned--ratio-0.25", "pruned--ratio-0.5"]),
        ("student", ["student"]),
        ("student--control", ["student--control"]),
    ],
)
def test_select_returns_a_model_or_the_branches_of_a_stage(name, expected_names):
    report = STORED_RUN.read_report()
    model_names = [
        "student",
        "student--control",
        "pruned--ratio-0.25",
        "pruned--ratio-0.5",
        "int8--ratio-0.25",
        "int8--ratio-0.5",
    ]
    report.models = [report.models[0].model_copy(update={"name": model_name}) for model_name in model_names]
    assert [model.name for model in report.select(name)] == expected_names
