"""No telemetry, no file in the home directory, and no outside path in a run directory."""

import getpass
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, read_directory_files

import plantcompress
from plantcompress.errors import InputError
from plantcompress.pipeline import ray_builder
from plantcompress.telemetry import OPT_OUT_VARIABLES

# The audit hook records and refuses every network call, so a failing test sends nothing from Python.
LIBRARY_IMPORT_SCRIPT = """
import os, sys

network_events = []
def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        network_events.append(event)
        raise PermissionError(event)
sys.addaudithook(refuse_network)

import plantcompress
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"  # ONNX Runtime's uploader is native code.

import huggingface_hub.constants, openvino, openvino_telemetry
import plantcompress.quantization.tuner
plantcompress.predict(sys.argv[1], sys.argv[2])
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
assert not openvino_telemetry.Telemetry().consent
assert network_events == []
"""
# OpenVINO sends nothing under CI, and the XDG directories would be outside the test's home directory.
UNSET_PREFIXES = (*OPT_OUT_VARIABLES, "CI", "XDG_")


def test_dependencies_send_nothing_and_write_nothing_to_the_home_directory(dataset_directory, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(UNSET_PREFIXES)}
    model_directory = REPOSITORY_ROOT / "tests/stored/format-1/models/int8"
    command = [
        sys.executable,
        "-c",
        LIBRARY_IMPORT_SCRIPT,
        model_directory,
        dataset_directory / "rust/0000.jpg",
    ]
    result = subprocess.run(
        command, env=environment | {"HOME": str(tmp_path)}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert read_directory_files(tmp_path) == {}


@pytest.mark.parametrize(("address", "environment_address"), [("local", ""), ("auto", "local")])
def test_ray_head_node_is_never_started(monkeypatch, address, environment_address):
    monkeypatch.setenv("RAY_ADDRESS", environment_address)
    monkeypatch.setattr(ray_builder, "import_extra", lambda *names: pytest.fail("Ray was imported."))
    with pytest.raises(InputError, match="--ray"):
        ray_builder.build_on_ray(address, nodes=[], configs={}, dataset=None, extra_test_sets={})


def test_run_directory_names_no_outside_directory_and_repeats(
    run_directory, recipe_file, dataset_directory, tmp_path, monkeypatch
):
    data_directory = shutil.copytree(dataset_directory, tmp_path / "alice/private/leaves")
    (data_directory / "rust/corrupt.jpg").write_bytes(b"not an image")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    plantcompress.run(recipe_file, data=data_directory, out="runs/first")

    private_texts = ["alice/", "private/", f"/{getpass.getuser()}/", tmp_path, REPOSITORY_ROOT, sys.prefix]
    for name, content in read_directory_files(Path("runs/first")).items():
        assert [text for text in private_texts if f"{text}".encode() in content] == [], name
    plantcompress.run("runs/first/recipe.yaml", out="runs/second")
    assert read_directory_files(Path("runs/second")) == read_directory_files(Path("runs/first"))
    assert plantcompress.open_report("runs/first").data.fingerprint == (
        plantcompress.open_report(run_directory).data.fingerprint
    )
