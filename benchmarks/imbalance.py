"""Measure what `balance: auto` gains over `none` on a 20:1 imbalance of the DeepWeeds sample.

    python benchmarks/imbalance.py data/deepweeds --work DIR

Every second class keeps a twentieth of its training and of its validation images, but at
least two. The test split stays balanced. Odd seeds reduce the other classes.
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import plantcompress
from plantcompress.console import configure_logging, suppress_library_output
from plantcompress.data.sources import list_samples
from plantcompress.formats.report import ModelResult
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.number_formats import format_percent

IMBALANCE_RATIO = 20
MIN_IMAGE_COUNT = 2
METRICS = ("macro_recall", "worst_class_recall", "calibration_error")
RECIPE_TEMPLATE = """
seed: {seed}
data: {{path: images, image_size: {image_size}}}
stages:
  - train: {{arch: {arch}, sweep: {{balance: [none, auto]}}}}
"""


def write_imbalanced_dataset(source: Path, output_directory: Path, seed: int) -> None:
    """Copy the splits of `source` to `output_directory`, reducing every second class."""
    paths: dict[tuple[str, str], list[str]] = defaultdict(list)
    for sample in list_samples(DataSpec(path=str(source))):
        paths[str(sample.split), sample.label].append(sample.path)
    rare_classes = sorted({label for _, label in paths})[1 - seed % 2 :: 2]
    for (split, label), class_paths in paths.items():
        image_count = len(class_paths)
        if split != "test" and label in rare_classes:
            image_count = max(MIN_IMAGE_COUNT, image_count // IMBALANCE_RATIO)
        class_directory = output_directory / split / label
        class_directory.mkdir(parents=True, exist_ok=True)
        for path in class_paths[:image_count]:
            shutil.copy(path, class_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A balanced dataset with train, val and test splits.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    parser.add_argument("--arch", default="leafnet2-s")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=2, help="Number of seeds.")
    args = parser.parse_args()
    configure_logging()

    results: dict[str, list[ModelResult]] = defaultdict(list)
    for seed in range(args.seeds):
        directory = args.work / f"seed-{seed}"
        write_imbalanced_dataset(args.data, directory / "images", seed)
        recipe_file = directory / "imbalance.yaml"
        recipe_file.write_text(RECIPE_TEMPLATE.format(seed=seed, image_size=args.image_size, arch=args.arch))
        with suppress_library_output():
            report = plantcompress.run(recipe_file, out=directory / "run")
        for balance in ("none", "auto"):
            results[balance].append(report.model(f"train--balance-{balance}"))

    rows = []
    for balance, models in results.items():
        means = [format_percent(fmean(getattr(model, metric) for model in models)) for metric in METRICS]
        rows.append([balance, ", ".join(format_percent(model.macro_recall) for model in models), *means])
    print(
        render_table(["`balance`", "Macro recall by seed", "Mean", "Worst class", "Calibration error"], rows)
    )


if __name__ == "__main__":
    main()
