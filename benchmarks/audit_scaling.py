"""Measure the CPU time of `audit` with an empty cache, for each data layout and image count.

python benchmarks/audit_scaling.py --work DIR [--counts 1000 100000] [--layouts NAME...]
"""

import argparse
import csv
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from plantcompress.data.audit import audit_dataset
from plantcompress.data.sources import list_dataset
from plantcompress.recipe.schema import DataSpec

CLASSES = [f"class{index}" for index in range(10)]
IMAGE_SIZE = 32
WARM_UP_IMAGE_COUNT = 200


class Record(NamedTuple):
    """A generated image file with its label and split."""

    file: Path
    label: str
    split: str


def write_images(directory: Path, image_count: int) -> list[Record]:
    """Write `image_count` distinct JPEG files, unless they exist. Every fifth image of a class is in test."""
    directory.mkdir(parents=True, exist_ok=True)
    records = []
    for index in range(image_count):
        file = directory / f"{index:07d}.jpg"
        if not file.exists():
            pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC).save(file)
        class_position, class_index = divmod(index, len(CLASSES))
        records.append(Record(file, CLASSES[class_index], "train" if class_position % 5 else "test"))
    return records


def link_images(root: Path, records: list[Record], directory_format: str) -> None:
    """Hard-link each image into the directory that `directory_format` gives for its label and split."""
    directories = [directory_format.format(label=record.label, split=record.split) for record in records]
    for directory in set(directories):
        (root / directory).mkdir(parents=True)
    for record, directory in zip(records, directories, strict=True):
        (root / directory / record.file.name).hardlink_to(record.file)


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `file`."""
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def build_class_directories(root: Path, records: list[Record]) -> Path:
    """Build class directories in a doubled wrapper."""
    link_images(root, records, "leaves/leaves/{label}")
    return root


def build_split_directories(root: Path, records: list[Record]) -> Path:
    """Build suffixed split directories, with a manifest that gives groups to bare file names."""
    link_images(root, records, "{split}_set/{label}")
    rows = [(record.file.name, index // 2) for index, record in enumerate(records)]
    write_csv(root / "manifest.csv", ["file", "group"], rows)
    return root


def build_absolute_path_table(root: Path, records: list[Record]) -> Path:
    """Build one CSV file with another machine's absolute paths."""
    link_images(root, records, "photos")
    rows = [(f"D:\\survey\\{record.file.name}", record.label) for record in records]
    write_csv(root / "export.csv", ["image", "choice"], rows)
    return root


def build_one_hot_folds(root: Path, records: list[Record]) -> Path:
    """Build one-hot CSV files for each split of a fold, with IDs that have no suffix."""
    link_images(root, records, "images")
    for split in ("train", "test"):
        members = [record for record in records if record.split == split]
        rows = [(record.file.stem, *(int(name == record.label) for name in CLASSES)) for record in members]
        write_csv(root / f"{split}_fold0.csv", ["image_id", *CLASSES], rows)
    return root


def build_json_lines(root: Path, records: list[Record]) -> Path:
    """Build split directories with one JSON Lines file in each."""
    link_images(root, records, "{split}")
    for split in ("train", "test"):
        members = [record for record in records if record.split == split]
        lines = [json.dumps({"file_name": record.file.name, "label": record.label}) for record in members]
        (root / split / "metadata.jsonl").write_text("\n".join(lines))
    return root


def build_zip(root: Path, records: list[Record]) -> Path:
    """Build a .zip file of class directories."""
    root.mkdir()
    with zipfile.ZipFile(root / "leaves.zip", "w") as archive:
        for record in records:
            archive.write(record.file, f"{record.label}/{record.file.name}")
    return root / "leaves.zip"


LAYOUT_BUILDERS: dict[str, Callable[[Path, list[Record]], Path]] = {
    "class-directories": build_class_directories,
    "split-directories": build_split_directories,
    "absolute-path-table": build_absolute_path_table,
    "one-hot-folds": build_one_hot_folds,
    "json-lines": build_json_lines,
    "zip": build_zip,
}


def measure_layout(layout: str, records: list[Record], work_directory: Path) -> tuple[float, float]:
    """Return the CPU seconds of the first audit of `records` in `layout`, and of listing them again."""
    scratch_directory = work_directory / "scratch"
    scratch_directory.mkdir()
    os.environ["PLANTCOMPRESS_CACHE"] = str(scratch_directory / "cache")
    try:
        spec = DataSpec(path=str(LAYOUT_BUILDERS[layout](scratch_directory / "data", records)))
        start_time = time.process_time()
        report = audit_dataset(spec)
        audit_end_time = time.process_time()
        list_dataset(spec)
        listing_end_time = time.process_time()
    finally:
        shutil.rmtree(scratch_directory)
    if report.photos != len(records) or report.unreadable or list(report.counts) != CLASSES:
        raise RuntimeError(f"The layout {layout} was misread.")
    return audit_end_time - start_time, listing_end_time - audit_end_time


def main() -> None:
    """Print one Markdown row for each layout and image count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUT_BUILDERS, default=list(LAYOUT_BUILDERS))
    arguments = parser.parse_args()
    work_directory = arguments.work.absolute()
    records = write_images(work_directory / "images", max(*arguments.counts, WARM_UP_IMAGE_COUNT))
    # The first audit imports scikit-learn.
    measure_layout("class-directories", records[:WARM_UP_IMAGE_COUNT], work_directory)
    print("| Layout | Images | Audit | Per image | Listing alone |\n|---|--:|--:|--:|--:|")
    for layout in arguments.layouts:
        for count in arguments.counts:
            audit_seconds, listing_seconds = measure_layout(layout, records[:count], work_directory)
            print(
                f"| {layout} | {count:,} | {audit_seconds:.2f} s | {1000 * audit_seconds / count:.2f} ms "
                f"| {listing_seconds:.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
