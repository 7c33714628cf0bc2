"""Measure how often `check --baseline` passes an equivalent model, and whether it fails injected faults.

    python benchmarks/gate.py PLANTVILLAGE RUN --work DIR

RUN is a completed run of the `plantvillage` recipe. Each fault is injected into its `tiny` model, which is
then measured again. Retraining uses a short recipe, whose accuracy varies more by seed than a long one's.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from inputs import CLI_COMMAND
from numpy.typing import NDArray
from onnx import numpy_helper

import plantcompress
from plantcompress.console import configure_logging
from plantcompress.evaluation.benchmark import benchmark_interleaved
from plantcompress.export.onnx_confidence import find_head
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession

MODEL_NAME = "tiny"
MODEL_PATH = f"models/{MODEL_NAME}/model.onnx"
SLOWDOWN_OPTIONS = ("--max-slowdown", "0.2")
TARGET_ACCURACY_DROP = 0.02
BISECTION_STEP_COUNT = 7
TARGET_LATENCY_RATIO = 1.45
MAX_NOOP_NODE_COUNT = 200
REPEAT_COUNT = 20
RETRAIN_COUNT = 10
RETRAIN_RECIPE = {
    "data": {"image_size": 48},
    "stages": [{"train": {"arch": "leafnet", "width": 0.75, "epochs": 3, "batch_size": 128}}],
}


@dataclass(frozen=True, kw_only=True)
class Directories:
    dataset: Path
    run: Path
    baseline: Path
    work: Path


def run_check(run_directory: Path, baseline_directory: Path, *options: str) -> bool:
    """Run `check`, print its failed checks, and return whether it passed."""
    command = [*CLI_COMMAND, "check", str(run_directory), "--baseline", str(baseline_directory), *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, 1):
        raise RuntimeError(f"`check` exited with code {result.returncode}:\n{result.stderr}")
    for line in result.stdout.splitlines():
        if line.startswith("FAIL"):
            print("   ", line[:200])
    return result.returncode == 0


def read_test_accuracy(run_directory: Path, model_name: str | None = None) -> float:
    """Return the test accuracy of `model_name`, or by default of the run's last stage."""
    accuracy = plantcompress.open_report(run_directory).select(model_name)[0].accuracy
    if accuracy is None:
        raise ValueError(f"{run_directory} has no test accuracy.")
    return accuracy


def write_faulty_run(model: onnx.ModelProto, directories: Directories) -> Path:
    """Measure `model` on the dataset, and return a run directory that holds it and its report."""
    run_directory = directories.work / "faulty"
    shutil.rmtree(run_directory, ignore_errors=True)
    model_file = run_directory / MODEL_PATH
    model_file.parent.mkdir(parents=True)
    onnx.save(model, model_file)
    command = [*CLI_COMMAND, "measure", str(model_file), "--data", str(directories.dataset), "--json"]
    (run_directory / "report.json").write_bytes(subprocess.check_output(command))
    return run_directory


def load_with_logit_offsets(model_file: Path, offsets: NDArray[np.floating]) -> onnx.ModelProto:
    """Load `model_file` and add `offsets`, one per class, to the bias of its last layer."""
    model = onnx.load(model_file)
    bias_name = find_head(model).input[2]
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == bias_name)
    bias.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(bias) + offsets.astype(np.float32), bias_name)
    )
    return model


def load_with_noop_nodes(model_file: Path, node_count: int) -> onnx.ModelProto:
    """Load `model_file` and prepend nodes that add latency, but change neither the logits nor the MACs."""
    model = onnx.load(model_file)
    tensor_names = ["image", *(f"i{index}" for index in range(node_count))]
    model.graph.node[0].input[0] = tensor_names[-1]
    for index in range(node_count):
        node = onnx.helper.make_node("Max", [tensor_names[index], "image"], [tensor_names[index + 1]])
        model.graph.node.insert(index, node)
    return model


def check_accuracy_drop(directories: Directories) -> None:
    """Bisect the scale of random logit offsets for a drop of `TARGET_ACCURACY_DROP`, and check that model."""
    class_count = len(plantcompress.open_report(directories.run).data.classes)
    baseline_accuracy = read_test_accuracy(directories.run, MODEL_NAME)
    unit_offsets = np.random.default_rng(0).standard_normal(class_count)
    min_scale = 0.0
    max_scale = 8.0
    for _ in range(BISECTION_STEP_COUNT):
        scale = (min_scale + max_scale) / 2
        model = load_with_logit_offsets(directories.run / MODEL_PATH, scale * unit_offsets)
        faulty_run = write_faulty_run(model, directories)
        accuracy_drop = baseline_accuracy - read_test_accuracy(faulty_run)
        if accuracy_drop < TARGET_ACCURACY_DROP:
            min_scale = scale
        else:
            max_scale = scale
    passed = run_check(faulty_run, directories.baseline)
    print(f"An accuracy drop of {100 * accuracy_drop:.2f} points passes: {passed}")


def check_suppressed_class(directories: Directories) -> None:
    test_counts = plantcompress.open_report(directories.run).data.counts["test"]
    offsets = np.zeros(len(test_counts))
    offsets[np.argmin(test_counts)] = -99
    faulty_run = write_faulty_run(load_with_logit_offsets(directories.run / MODEL_PATH, offsets), directories)
    passed = run_check(faulty_run, directories.baseline)
    print(f"Zero recall on the rarest class passes: {passed}")


def check_larger_file(directories: Directories) -> None:
    model_file = directories.run / MODEL_PATH
    model = onnx.load(model_file)
    model.doc_string = " " * (model_file.stat().st_size // 20)
    passed = run_check(write_faulty_run(model, directories), directories.baseline)
    print(f"A 5% larger file passes: {passed}")


def check_slower_and_missing_model(directories: Directories) -> None:
    """Check a model that is slower by `TARGET_LATENCY_RATIO`, then the same run without its model file."""
    model_file = directories.run / MODEL_PATH
    for node_count in range(1, MAX_NOOP_NODE_COUNT):
        model = load_with_noop_nodes(model_file, node_count)
        sessions = [OnnxRuntimeSession(model_file), OnnxRuntimeSession(model.SerializeToString())]
        baseline_timing, timing = benchmark_interleaved(sessions, rounds=5)
        latency_ratio = timing.latency_ms / baseline_timing.latency_ms
        if latency_ratio >= TARGET_LATENCY_RATIO:
            break
    faulty_run = write_faulty_run(model, directories)
    passed = run_check(faulty_run, directories.baseline, *SLOWDOWN_OPTIONS)
    print(f"A {latency_ratio:.2f}x slower model passes: {passed}")

    shutil.rmtree(faulty_run / "models")
    passed = run_check(faulty_run, directories.baseline)
    print(f"A missing model passes: {passed}")


def check_unchanged_run_under_load(directories: Directories) -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load_process:
        try:
            results = [
                run_check(directories.run, directories.baseline, *SLOWDOWN_OPTIONS)
                for _ in range(REPEAT_COUNT)
            ]
        finally:
            load_process.kill()
    print(f"An unchanged run, with one other core busy, passes {results.count(True)} of {REPEAT_COUNT} times")


def check_retrained_models(directories: Directories) -> None:
    """Train `RETRAIN_RECIPE` with several seeds, and check each run against that of seed 0."""
    recipe_file = directories.work / "retrain.yaml"
    recipe_file.write_text(json.dumps(RETRAIN_RECIPE))
    runs = [directories.work / f"seed-{seed}" for seed in range(RETRAIN_COUNT + 1)]
    for seed, run in enumerate(runs):
        if not (run / "report.json").exists():
            plantcompress.run(recipe_file, data=directories.dataset, out=run, overrides={"seed": seed})
    print("Accuracies:", *(f"{read_test_accuracy(run):.2%}" for run in runs))
    results = [run_check(run, baseline_directory=runs[0]) for run in runs[1:]]
    print(f"A model retrained with another seed passes {results.count(True)} of {RETRAIN_COUNT} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The PlantVillage dataset.")
    parser.add_argument("run", type=Path, help="A completed run of `plantvillage`.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for baselines and runs.")
    args = parser.parse_args()
    configure_logging()

    directories = Directories(
        dataset=args.data, run=args.run, baseline=args.work / "baseline", work=args.work
    )
    subprocess.run([*CLI_COMMAND, "check", args.run, "--save-baseline", directories.baseline], check=True)
    check_accuracy_drop(directories)
    check_suppressed_class(directories)
    check_larger_file(directories)
    check_slower_and_missing_model(directories)
    check_unchanged_run_under_load(directories)
    check_retrained_models(directories)


if __name__ == "__main__":
    main()
