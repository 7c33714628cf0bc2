"""Measure the time and peak memory of a first run and a cached run, as the dataset grows tenfold.

    python benchmarks/growth.py --work DIR

Images are 32 px and a `leafnet` of width 0.25 trains for one epoch, so that training does not dominate the
time.
"""

import argparse
import shutil
from pathlib import Path

from inputs import CLI_COMMAND, measure_command, write_random_dataset

from plantcompress.reporting.markdown import render_table

IMAGE_COUNTS = (40_000, 400_000)
CLASS_COUNT = 10
CHAIN_ARGUMENTS = (
    "chain --data images --image-size 32 train --arch leafnet --width 0.25 --epochs 1 --batch-size 256"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    args = parser.parse_args()

    command = [*CLI_COMMAND, *CHAIN_ARGUMENTS.split()]
    rows = []
    for image_count in IMAGE_COUNTS:
        directory = args.work / str(image_count)
        write_random_dataset(directory / "images", image_count, CLASS_COUNT)
        shutil.rmtree(directory / "cache", ignore_errors=True)
        first_run = measure_command(command, directory)
        cached_run = measure_command(command, directory)
        rows.append([f"{image_count:,}", *first_run.format_cells(), *cached_run.format_cells()])
    print(render_table(["Photos", "First run", "Peak memory", "Repeat", "Peak memory"], rows))


if __name__ == "__main__":
    main()
