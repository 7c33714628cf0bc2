"""Measure the time and peak memory of every command and of the Python API, on a small and a large input.

    python benchmarks/commands.py --work DIR [--input small] [--only TEXT]

The small input is 300 images in 3 classes and a report of 3 models. The large input is 40,000 images in 1,000
classes and a report of 70 models, copied from its run's three. Images are 32 px and each stage trains for one
epoch, so that training does not dominate the time. The cache is empty before the first row.
"""

import argparse
import shlex
import shutil
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from inputs import CLI_COMMAND, ResourceUsage, measure_command, write_random_dataset

import plantcompress
from plantcompress.reporting.markdown import render_table


@dataclass(frozen=True)
class InputSize:
    image_count: int
    class_count: int
    model_count: int


def build_cli_command(arguments: str) -> list[str]:
    return [*CLI_COMMAND, *shlex.split(arguments)]


def build_python_command(call: str) -> list[str]:
    return [sys.executable, "-c", f"import plantcompress; plantcompress.{call}"]


INPUT_SIZES = {
    "small": InputSize(image_count=300, class_count=3, model_count=3),
    "large": InputSize(image_count=40_000, class_count=1000, model_count=70),
}
RECIPE_TEXT = """
name: chain
data: {path: images, image_size: 32}
defaults: {epochs: 1, batch_size: 128, views: 1}
stages:
  - train: {arch: leafnet, width: 0.5}
  - prune: {}
  - quantize: {}
"""
CHAIN_ARGUMENTS = (
    "chain --data images --image-size 32 --set defaults.epochs=1 --set defaults.batch_size=128 "
    "--set defaults.views=1 train --arch leafnet --width 0.5 prune quantize"
)
MODEL_PATH = "runs/chain/models/quantize"
IMAGE_PATH = "'images/class 0/0.jpg'"
TFLITE_PATH = "exported/litert.tflite"
OUTPUT_DIRECTORY_NAMES = ("cache", "runs", "replicated", "rendered", "exported", "search")

# These always run, because they write the run and the .tflite file that `FILTERED_COMMANDS` read.
SETUP_COMMANDS = {
    "--help": build_cli_command("--help"),
    "recipes": build_cli_command("recipes"),
    "run --dry-run": build_cli_command("run recipe.yaml --dry-run"),
    "run": build_cli_command("run recipe.yaml"),
    "run, again": build_cli_command("run recipe.yaml"),
    "chain, the same run": build_cli_command(CHAIN_ARGUMENTS),
    "Python: run, the same run": build_python_command("run('recipe.yaml')"),
    "export --to litert": build_cli_command(f"export {MODEL_PATH} --to litert --out {TFLITE_PATH}"),
}
# `--only` selects among these.
FILTERED_COMMANDS = {
    "audit": build_cli_command("audit images"),
    "predict, one photo": build_cli_command(f"predict {MODEL_PATH} {IMAGE_PATH}"),
    "predict, all photos": build_cli_command(f"predict {MODEL_PATH} images"),
    "predict --json": build_cli_command(f"predict {MODEL_PATH} images --json"),
    "Python: predict": build_python_command(f"predict('{MODEL_PATH}', 'images')"),
    "predict .tflite, one photo": build_cli_command(f"predict {TFLITE_PATH} {IMAGE_PATH}"),
    "predict .tflite, all photos": build_cli_command(f"predict {TFLITE_PATH} images"),
    "Python: predict .tflite": build_python_command(f"predict('{TFLITE_PATH}', 'images')"),
    "explain RUN": build_cli_command("explain runs/chain --out exported/errors.html"),
    "explain, one photo": build_cli_command(f"explain {MODEL_PATH} {IMAGE_PATH} --out exported/one.html"),
    "explain, one class": build_cli_command(
        f"explain {MODEL_PATH} 'images/class 0' --out exported/class.html"
    ),
    "explain .tflite, one photo": build_cli_command(
        f"explain {TFLITE_PATH} {IMAGE_PATH} --out exported/tflite.html"
    ),
    "measure MODEL --data": build_cli_command(f"measure {MODEL_PATH} --data images"),
    "measure RUN": build_cli_command("measure replicated"),
    "export --to openvino": build_cli_command(f"export {MODEL_PATH} --to openvino --out exported"),
    "export --to mediapipe": build_cli_command(
        f"export {MODEL_PATH} --to mediapipe --out exported/phone.tflite"
    ),
    "export --to c": build_cli_command(f"export {MODEL_PATH} --to c --out exported"),
    "export --to c --data": build_cli_command(f"export {MODEL_PATH} --to c --out exported --data images"),
    "run, for the target c": build_cli_command("run recipe.yaml --set target=c --out runs/c"),
    "Python: run, for the target mediapipe": build_python_command(
        "run('recipe.yaml', out='runs/mediapipe', overrides={'target': 'mediapipe'})"
    ),
    "report": build_cli_command("report replicated"),
    "report --out": build_cli_command("report replicated --out rendered"),
    "check --baseline": build_cli_command("check replicated --baseline replicated"),
    "Python: open_report": build_python_command("open_report('replicated')"),
    "search --time 30s": build_cli_command("search --data images --max-size 200KB --time 30s"),
    "Python: search, 30 s, warm cache": build_python_command(
        "search('images', seconds=30, out='search', max_size='200KB')"
    ),
    "cache": build_cli_command("cache"),
    "cache clear": build_cli_command("cache clear"),
}


def replicate_models(run_directory: Path, output_directory: Path, model_count: int) -> None:
    """Write a run of `model_count` models, which are renamed copies of those in `run_directory`."""
    report = plantcompress.open_report(run_directory)
    source_models = report.models
    report.models = []
    for index in range(model_count):
        copy_index, source_index = divmod(index, len(source_models))
        source_model = source_models[source_index]
        suffix = f"--copy-{copy_index}"
        model = source_model.model_copy()
        model.name += suffix
        if model.parent:
            model.parent += suffix
        if model.teacher:
            model.teacher += suffix
        # Distinct latencies keep the points of the plots from overlapping.
        model.latency_ms *= 1 + index / 100
        report.models.append(model)
        shutil.copytree(
            run_directory / "models" / source_model.name, output_directory / "models" / model.name
        )
    (output_directory / "report.json").write_text(report.model_dump_json(), "utf-8")


def measure_commands(directory: Path, size: InputSize, name_filter: str) -> dict[str, ResourceUsage]:
    """Run the commands in `directory` on an input of `size`, and return their resource usage by row name."""
    write_random_dataset(directory / "images", size.image_count, size.class_count)
    for name in OUTPUT_DIRECTORY_NAMES:
        shutil.rmtree(directory / name, ignore_errors=True)
    (directory / "recipe.yaml").write_text(RECIPE_TEXT)

    usages = {name: measure_command(command, directory) for name, command in SETUP_COMMANDS.items()}
    replicate_models(directory / "runs/chain", directory / "replicated", size.model_count)
    for name, command in FILTERED_COMMANDS.items():
        if name_filter in name:
            usages[name] = measure_command(command, directory)
    return usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    parser.add_argument(
        "--only", default="", help="After the runs, measure only rows whose name has this text."
    )
    parser.add_argument("--input", choices=INPUT_SIZES, help="Measure only this input. Default: both.")
    args = parser.parse_args()

    headings = ["Command"]
    cells_by_command: dict[str, list[str]] = defaultdict(list)
    for input_name in [args.input] if args.input else INPUT_SIZES:
        headings += [input_name.capitalize(), "Peak memory", "CPU time"]
        usages = measure_commands(args.work / input_name, INPUT_SIZES[input_name], args.only)
        for name, usage in usages.items():
            cells_by_command[name] += [*usage.format_cells(), f"{usage.cpu_seconds:.1f} s"]
    print(render_table(headings, [[name, *cells] for name, cells in cells_by_command.items()]))


if __name__ == "__main__":
    main()
