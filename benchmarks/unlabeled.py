"""Measure the accuracy that unlabeled images add to the `field` recipe.

    python benchmarks/unlabeled.py data/plantdoc --work DIR

Of every eight training images, one goes to the validation split, two stay labeled and five become unlabeled.
"""

import argparse
import shutil
from itertools import cycle
from pathlib import Path

import plantcompress
from plantcompress.console import configure_logging
from plantcompress.images import find_images
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.number_formats import format_percent

# Consecutive training images are copied to these directories in turn.
DESTINATIONS = ["labeled/val"] + 2 * ["labeled/train"] + 5 * ["unlabeled"]


def split_dataset(dataset_directory: Path, work_directory: Path) -> None:
    """Copy the dataset into the `labeled` and `unlabeled` subdirectories of `work_directory`."""
    shutil.copytree(dataset_directory / "test", work_directory / "labeled/test", dirs_exist_ok=True)
    image_paths = sorted(find_images(dataset_directory / "train"))
    for image_path, destination in zip(image_paths, cycle(DESTINATIONS)):
        class_directory = work_directory / destination / Path(image_path).parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, class_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Dataset with train/ and test/ directories.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    args = parser.parse_args()
    configure_logging()

    work_directory = args.work.absolute()
    split_dataset(args.data, work_directory)
    overrides_by_variant: dict[str, dict[str, object]] = {
        "without": {"student.control": False},
        "with": {"student.control": False, "data.unlabeled": str(work_directory / "unlabeled")},
    }
    rows = []
    for variant, overrides in overrides_by_variant.items():
        report = plantcompress.run(
            "field", data=work_directory / "labeled", out=work_directory / variant, overrides=overrides
        )
        for name in ("teacher", "best"):
            model = report.model(name)
            rows.append(
                [f"{name}, {variant}", format_percent(model.val_accuracy), format_percent(model.accuracy)]
            )
    print(render_table(["Unlabelled photos", "Val", "Test"], rows))


if __name__ == "__main__":
    main()
