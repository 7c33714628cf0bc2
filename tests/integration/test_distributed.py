"""Training in several processes with torchrun and Ray, on the loopback interface."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import POLL_INTERVAL_SECONDS, start_cli_process, wait_for_checkpoint, write_recipe
from safetensors.torch import load_file

import plantcompress

DISTILLATION_RECIPE = """
data: {{path: {dataset_directory}, image_size: 32}}
stages:
  - train:   {{name: teacher, arch: leafnet, width: 0.5, epochs: 10}}
  - distill: {{name: student, arch: leafnet, width: 0.4, epochs: 8, views: 2, batch_size: 33}}
"""
PARALLEL_RECIPE = """
data: {{path: {dataset_directory}, image_size: 32}}
stages:
  - train: {{name: wide, arch: leafnet, width: 0.5, epochs: 10}}
  - train: {{name: narrow, arch: leafnet, width: 0.4, epochs: 8}}
"""
RAY_CLUSTER_SCRIPT = """
import sys, ray
context = ray.init(
    num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
RESUME_MARKER = "resuming"
CACHE_HIT_MARKER = "from the cache"


@pytest.fixture
def start_torchrun(monkeypatch):
    """A function that starts a script or a module on two ranks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def start_process(*arguments):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            *arguments,
        ]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start_process


@pytest.fixture
def ray_cluster(tmp_path, monkeypatch):
    """The process of a two-CPU Ray cluster. The first line of its stdout is its address."""
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes its authentication token there.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Binds every socket to loopback.
    # Without this file, Ray queries cloud metadata addresses even when usage statistics are disabled.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    command = [sys.executable, "-c", RAY_CLUSTER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


def test_two_ranks_match_the_gradients_and_the_deadline_of_one_rank(start_torchrun, tmp_path):
    process = start_torchrun(Path(__file__).with_name("record_gradients.py"), tmp_path)
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr

    one_rank = load_file(tmp_path / "one-rank.safetensors")
    two_ranks = load_file(tmp_path / "all-ranks.safetensors")
    assert one_rank.pop("shard_size") == 7
    assert two_ranks.pop("shard_size") == 4
    assert one_rank["0.weight"].abs().max() > 0.01
    torch.testing.assert_close(two_ranks, one_rank, atol=1e-6, rtol=1e-5)
    epoch_count = int((tmp_path / "timed-all-ranks.txt").read_text())
    assert 5 < epoch_count < 20
    assert epoch_count == int((tmp_path / "timed-one-rank.txt").read_text())


def test_two_ranks_resume_after_a_kill_and_match_one_process(
    start_torchrun, run_directory, dataset_directory, tmp_path, isolated_cache
):
    recipe_file = write_recipe(tmp_path, DISTILLATION_RECIPE.format(dataset_directory=dataset_directory))
    arguments = ["-m", "plantcompress", "run", recipe_file, "--out", tmp_path / "out", "--json"]
    interrupted_process = start_torchrun(*arguments)
    wait_for_checkpoint(interrupted_process, isolated_cache)
    for rank_process in psutil.Process(interrupted_process.pid).children():
        rank_process.kill()
    interrupted_process.communicate()

    resumed_process = start_torchrun(*arguments)
    stdout, stderr = resumed_process.communicate()

    assert resumed_process.returncode == 0, stderr
    assert stderr.count(RESUME_MARKER) == 1, stderr
    single_process_report = plantcompress.open_report(run_directory)
    for model in json.loads(stdout)["models"]:
        # Augmentation and batch normalization differ between shards, so the weights cannot be equal.
        assert model["accuracy"] == pytest.approx(
            single_process_report.model(model["name"]).accuracy, abs=0.15
        )
        # The history is summed over the ranks; `val_accuracy` is one process's score of the exported file.
        assert model["history"][-1]["val_accuracy"] == pytest.approx(model["val_accuracy"], abs=0.045)

    # The teacher outputs gathered from two ranks equal those that one process computes.
    gathered_outputs = {file: np.load(file) for file in isolated_cache.glob("*-outputs-*/values.npy")}
    assert len(gathered_outputs) == 4  # Features and logits of two views.
    for file in gathered_outputs:
        file.unlink()
    plantcompress.run(recipe_file, out=tmp_path / "single-process", overrides={"student.epochs": 1})
    for file, values in gathered_outputs.items():
        assert np.allclose(np.load(file), values, atol=1e-2)


def test_ray_retries_a_killed_worker_and_matches_one_process(
    run_directory, dataset_directory, tmp_path, isolated_cache, ray_cluster
):
    recipe_file = write_recipe(tmp_path, PARALLEL_RECIPE.format(dataset_directory=dataset_directory))
    ray_address = ray_cluster.stdout.readline().strip()
    driver = start_cli_process("run", recipe_file, "--ray", ray_address, "--out", tmp_path / "out")
    while len(list(isolated_cache.glob("*.partial/checkpoints/*.checkpoint"))) < 2:
        assert driver.poll() is None, "The run ended before two workers trained concurrently."
        time.sleep(POLL_INTERVAL_SECONDS)
    cluster_processes = psutil.Process(ray_cluster.pid).children(recursive=True)
    worker = next(process for process in cluster_processes if "_build" in process.name())
    worker.kill()

    _, stderr = driver.communicate()

    assert driver.returncode == 0, stderr
    assert RESUME_MARKER in stderr
    assert stderr.count(CACHE_HIT_MARKER) == 2, stderr  # The driver trains neither model.
    for name, single_process_name in [("wide", "teacher"), ("narrow", "student--control")]:
        onnx_file = tmp_path / "out/models" / name / "model.onnx"
        expected_file = run_directory / "models" / single_process_name / "model.onnx"
        assert onnx_file.read_bytes() == expected_file.read_bytes()
