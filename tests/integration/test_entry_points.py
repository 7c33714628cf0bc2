"""What the CLI imports at startup, and the global state that the Python API leaves unchanged."""

import json
import os
import subprocess
import sys

import pytest
from helpers import REPOSITORY_ROOT, create_test_image

import plantcompress

LIBRARY_CALL_SCRIPT = """
import logging, sys, warnings
import plantcompress

class SettingsChecker(logging.Handler):
    def emit(self, record):
        assert logging.root.manager.disable == logging.NOTSET
        assert ("ignore", None, Warning, None, 0) not in warnings.filters
        print(record.name)

checker = SettingsChecker()
logging.basicConfig(level=logging.INFO, handlers=[checker])
plantcompress.run(sys.argv[1], out=sys.argv[2])
assert logging.root.handlers == [checker]
assert logging.root.level == logging.INFO
assert logging.getLogger("plantcompress").handlers == []
"""


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def list_cli_imports(*arguments):
    import_log = run_python("-X", "importtime", "-m", "plantcompress", *arguments).stderr
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


def test_predict_imports_no_schema_library(tmp_path):
    create_test_image(seed=0).save(tmp_path / "leaf.png")
    model_directory = REPOSITORY_ROOT / "tests/stored/format-1/models/int8"
    imported_modules = list_cli_imports("predict", model_directory, tmp_path / "leaf.png")
    assert "onnxruntime" in imported_modules
    assert imported_modules.isdisjoint({"torch", "pydantic"})


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]], ids=" ".join)
def test_help_imports_no_slow_library(arguments):
    imported_modules = list_cli_imports(*arguments)
    assert "click" in imported_modules
    assert imported_modules.isdisjoint({"torch", "numpy", "pydantic", "onnxruntime", "rich"})


@pytest.mark.usefixtures("run_directory")  # Fills the cache.
def test_library_call_logs_through_the_callers_configuration(recipe_file, tmp_path):
    logger_names = run_python("-c", LIBRARY_CALL_SCRIPT, recipe_file, tmp_path / "run").stdout.split()
    assert "plantcompress" in logger_names


@pytest.mark.usefixtures("run_directory")  # Fills the cache.
def test_cached_run_imports_no_torch(recipe_file, tmp_path):
    script = "import sys, plantcompress; plantcompress.run(sys.argv[1], out=sys.argv[2]); print(*sys.modules)"
    assert "torch" not in run_python("-c", script, recipe_file, tmp_path / "run").stdout.split()


@pytest.mark.parametrize("arguments", [["--help"], ["recipes"]], ids=["text", "table"])
def test_closed_pipe_exits_141_silently(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "plantcompress", *arguments]
    result = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE, check=False)
    os.close(write_descriptor)
    assert result.returncode == 141
    assert result.stderr == b""


def test_redirected_json_is_independent_of_the_console_encoding(tmp_path, monkeypatch):
    report = plantcompress.open_report(REPOSITORY_ROOT / "tests/stored/format-1")
    report.data.classes[0] = "é葉🌿"
    (tmp_path / "report.json").write_text(report.model_dump_json(), "utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    stdout = run_python("-m", "plantcompress", "report", tmp_path, "--json").stdout
    assert stdout.isascii()
    assert json.loads(stdout)["data"]["classes"] == report.data.classes
