"""Pin the keys and value types of every `--json` document, which are a public interface.

`json_shapes.json` lists the published keys. Add new ones to it; never rename or remove one.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import write_test_images

SHAPES_FILE = Path(__file__).with_name("json_shapes.json")
JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
}
# The keys of these objects are data, such as paths, and not part of the format.
MAPPING_PATHS = {"$.unreadable"}
# Whether these arrays have items depends on the machine's arithmetic, so their items are not compared.
MACHINE_DEPENDENT_ARRAY_PATHS = {
    "$.models[].notes",
    "$.models[].quantization.float_layers",
    "$.models[].quantization.narrow_layers",
}
# A number only on a machine with energy counters, so its type is recorded as null.
ENERGY_PATH = "$.models[].energy_mj"


def collect_types(value, path, types_by_path):
    """Add the JSON type of `value`, and of each value in it, to `types_by_path`. Null adds only the path."""
    type_names = types_by_path[path]
    if value is not None and path != ENERGY_PATH:
        type_names.add(JSON_TYPE_NAMES[type(value)])
    if isinstance(value, list) and path not in MACHINE_DEPENDENT_ARRAY_PATHS:
        for item in value:
            collect_types(item, f"{path}[]", types_by_path)
    elif isinstance(value, dict):
        for key, item in value.items():
            collect_types(item, f"{path}.*" if path in MAPPING_PATHS else f"{path}.{key}", types_by_path)


def compute_shape(document):
    """Return the type at each path of `document`, such as `{"$.models[].name": "string"}`."""
    types_by_path = defaultdict(set)
    collect_types(document, "$", types_by_path)
    return {path: "|".join(sorted(type_names)) or "null" for path, type_names in types_by_path.items()}


def assert_shape(result, shape_name):
    expected_shape = json.loads(SHAPES_FILE.read_text("utf-8"))[shape_name]
    shape = compute_shape(result.parse_json())
    assert {path: shape.get(path) for path in expected_shape} == expected_shape


@pytest.fixture
def model_directory(run_directory):
    return run_directory / "models" / "int8"


@pytest.mark.usefixtures("run_directory")  # Fills the cache.
def test_run_json_keeps_its_shape(run_cli, recipe_file, tmp_path):
    assert_shape(run_cli("run", recipe_file, "--out", tmp_path / "run", "--json"), "run")


def test_dry_run_json_keeps_its_shape(run_cli, recipe_file):
    assert_shape(run_cli("run", recipe_file, "--dry-run", "--json"), "dry_run")


@pytest.mark.usefixtures("run_directory")  # Fills the cache with the same stage.
def test_chain_json_keeps_its_shape(run_cli, dataset_directory, tmp_path):
    chain_options = ["--data", dataset_directory, "--image-size", 32, "--out", tmp_path / "run", "--json"]
    stage = ["train", "--name", "teacher", "--arch", "leafnet", "--width", 0.5, "--epochs", 10]
    assert_shape(run_cli("chain", *chain_options, *stage), "chain")


def test_report_json_has_the_shape_of_run_json(run_cli, run_directory):
    assert_shape(run_cli("report", run_directory, "--json"), "run")


def test_predict_json_keeps_its_shape(run_cli, model_directory, dataset_directory):
    image_file = dataset_directory / "rust" / "0000.jpg"
    assert_shape(run_cli("predict", model_directory, image_file, "--top", 2, "--json"), "predict")


def test_measure_json_keeps_its_shape(run_cli, model_directory, dataset_directory):
    assert_shape(run_cli("measure", model_directory, "--data", dataset_directory, "--json"), "measure")


def test_export_json_keeps_its_shape(run_cli, run_directory, dataset_directory, tmp_path):
    export_options = ["--to", "openvino", "--out", tmp_path, "--data", dataset_directory, "--json"]
    assert_shape(run_cli("export", run_directory / "models" / "student", *export_options), "export")


def test_audit_json_keeps_its_shape(run_cli, tmp_path):
    image_files = write_test_images(tmp_path, ["healthy", "rust"], count=60)
    shutil.copy(image_files[0], tmp_path / "rust" / "duplicate.png")
    (tmp_path / "rust" / "corrupt.png").write_bytes(b"not an image")
    assert_shape(run_cli("audit", tmp_path, "--json"), "audit")
