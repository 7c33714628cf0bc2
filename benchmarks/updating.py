"""Measure the CPU time and the accuracy of updating a deployed model, as docs/updating.md describes.

    python benchmarks/updating.py data/plantvillage --work DIR

The first run has all tomato classes but one. The update adds a quarter more training images to each, and the
last class with few images. Use an empty cache, or the times mean nothing.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np

import plantcompress
from plantcompress.console import configure_logging, suppress_library_output
from plantcompress.formats.report import Report
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.number_formats import format_percent, format_size

CLASS_PATTERN = "Tomato*"
NEW_CLASS = "Tomato___Leaf_Mold"
FIRST_COUNTS = {"train": 80, "val": 25, "test": 70}
GROWN_COUNTS = FIRST_COUNTS | {"train": 100}
NEW_CLASS_COUNTS = {"train": 20, "val": 5, "test": 70}
FIRST_RECIPE = """
data: {{path: images, image_size: {image_size}}}
stages:
  - train: {{arch: {arch}}}
  - prune: {{}}
  - quantize: {{name: int8}}
"""
UPDATE_RECIPE = """
data: {{path: images, image_size: {image_size}}}
stages:
  - load: {{name: deployed, weights: first/models/int8}}
  - train: {{from: deployed}}
  - quantize: {{name: int8}}
"""


def copy_class(source: Path, output_directory: Path, label: str, image_counts: dict[str, int]) -> None:
    """Copy a fixed random sample of each split. A larger count gives a superset of a smaller one."""
    for split, image_count in image_counts.items():
        paths = sorted((source / split / label).iterdir())
        class_directory = output_directory / split / label
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in np.random.default_rng(0).permutation(len(paths))[:image_count]:
            shutil.copy(paths[index], class_directory)


def run_timed_recipe(recipe_text: str, output_directory: Path) -> tuple[Report, float]:
    """Return the report of a run, and its CPU time in seconds."""
    recipe_file = output_directory.with_suffix(".yaml")
    recipe_file.write_text(recipe_text)
    start_time = time.process_time()
    with suppress_library_output():
        report = plantcompress.run(recipe_file, out=output_directory)
    return report, time.process_time() - start_time


def format_row(title: str, report: Report, cpu_seconds: float) -> list[str]:
    model = report.model("int8")
    recalls = dict(zip(report.data.classes, model.class_recall, strict=True))
    new_class_recall = recalls.pop(NEW_CLASS, None)
    return [
        title,
        f"{cpu_seconds:.0f} s",
        format_size(model.size_bytes),
        format_percent(float(np.mean(np.array(list(recalls.values()))))),
        format_percent(new_class_recall),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="PlantVillage, with train/, val/ and test/ directories.")
    parser.add_argument("--work", type=Path, required=True, help="A new directory for inputs and outputs.")
    parser.add_argument("--arch", default="leafnet2-s")
    parser.add_argument("--image-size", type=int, default=64)
    args = parser.parse_args()
    configure_logging()

    image_directory = args.work / "images"
    old_classes = {path.name for path in (args.data / "train").glob(CLASS_PATTERN)} - {NEW_CLASS}
    for label in old_classes:
        copy_class(args.data, image_directory, label, FIRST_COUNTS)
    first_run = run_timed_recipe(FIRST_RECIPE.format_map(vars(args)), args.work / "first")

    for label in old_classes:
        copy_class(args.data, image_directory, label, GROWN_COUNTS)
    copy_class(args.data, image_directory, NEW_CLASS, NEW_CLASS_COUNTS)
    update = run_timed_recipe(UPDATE_RECIPE.format_map(vars(args)), args.work / "update")

    rows = [format_row("First run", *first_run), format_row("Update", *update)]
    print(render_table(["Run", "CPU time", "Size", "Recall of the old classes", "Of the new class"], rows))


if __name__ == "__main__":
    main()
