import shutil

import pytest
from helpers import REPOSITORY_ROOT, write_recipe

import plantcompress
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.pipeline.measurement import resolve_data_spec

FLOAT32_BYTES = 4


@pytest.mark.parametrize(
    ("arch", "expected_gflops", "expected_parameter_count"),
    [("resnet18", 3.63, 11.69e6), ("vit_small_patch16_224", 9.20, 22.05e6)],
)
def test_architecture_costs_match_published_values(run_cli, arch, expected_gflops, expected_parameter_count):
    (model,) = run_cli("measure", arch, "--json").parse_json()["models"]
    assert model["gflops"] == pytest.approx(expected_gflops, rel=0.005)
    assert model["params"] == pytest.approx(expected_parameter_count, rel=0.005)


def test_measuring_a_run_on_its_dataset_reproduces_its_report(run_cli, run_directory, dataset_directory):
    result = run_cli("measure", run_directory, "--data", dataset_directory, "--threads", 2, "--json")
    measured_report = result.parse_json()
    expected_models = plantcompress.open_report(run_directory).models
    for measured, expected in zip(measured_report["models"], expected_models, strict=True):
        for field in ("name", "accuracy", "size_bytes", "params", "gflops"):
            assert measured[field] == getattr(expected, field)
    assert measured_report["machine"]["threads"] == 2


def test_moved_data_is_read_with_the_keys_of_its_run(tmp_path):
    shutil.copy(REPOSITORY_ROOT / "tests/stored/format-1/report.json", tmp_path)
    write_recipe(tmp_path, "{data: {path: old/survey, fold: 1, class_names: [a, b]}, stages: [train]}")
    moved_spec = resolve_data_spec("new/survey", RunDirectory(tmp_path))
    assert (moved_spec.fold, moved_spec.class_names) == (1, ["a", "b"])
    assert resolve_data_spec("new/other", RunDirectory(tmp_path)).fold is None


def test_peak_activation_memory_is_the_largest_sum_of_a_layer_input_and_output(run_directory):
    report = plantcompress.open_report(run_directory)
    input_elements = 32 * 32 * 3
    first_output_elements = 16 * 16 * 16
    second_output_elements = 8 * 8 * 16
    first_layer_elements = input_elements + first_output_elements
    second_layer_elements = first_output_elements + second_output_elements

    assert report.model("int8").peak_activation_bytes == first_layer_elements
    expected_float_bytes = FLOAT32_BYTES * max(first_layer_elements, second_layer_elements)
    assert report.model("teacher").peak_activation_bytes == expected_float_bytes
