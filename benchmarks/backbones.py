"""Compare each packaged backbone with two alternatives of the same file size and training time.

    python benchmarks/backbones.py data/deepweeds --work DIR

The alternatives are the same network from random weights, and ImageNet's MobileNetV3-Small pruned to the
size. A DINOv2-S linear probe is the reference. Only the training split is reduced.
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path

import plantcompress
from plantcompress.console import configure_logging, suppress_library_output
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.samples import SPLITS
from plantcompress.formats.report import ModelResult
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.number_formats import format_percent, format_size

SIZE_BUDGETS = {"leafnet2-xs": 40_000, "leafnet2-s": 100_000, "leafnet2-m": 500_000}
IMAGENET_ARCH = "mobilenetv3_small_100.lamb_in1k"
PROBE_IMAGE_SIZE = 126
# `max_seconds` ends every stage, so the epochs only have to be sufficient.
RECIPE_HEADER = """
data: {{path: images, image_size: {image_size}}}
defaults: {{epochs: 10000, allow_collapse: true}}
stages:
"""
PROBE_STAGES = "  - train: {{arch: dinov2-s, freeze: encoder, image_size: {probe_image_size}, epochs: null}}"
QUANTIZE_STAGE = "\n  - quantize: {{max_size: {max_size}, max_drop: 1}}"
METHOD_STAGES = {
    "Pretrained": "  - train: {{arch: {arch}, max_seconds: {seconds}}}",
    "From scratch": "  - train: {{arch: {arch}, pretrained: false, max_seconds: {seconds}}}",
    "Pruned MobileNetV3": (
        "  - train: {{arch: {imagenet_arch}, freeze: encoder, epochs: null}}\n"
        "  - prune: {{max_size: {max_size}, scope: global, round_to: 4, soft_weight: 0, "
        "optimizer: muon, lr: 0.004, max_seconds: {seconds}}}"
    ),
}


def write_subset(source: Path, output_directory: Path, images_per_class: int) -> None:
    """Copy the splits of `source`, keeping at most `images_per_class` training images of each class."""
    dataset = open_dataset(DataSpec(path=str(source.absolute())), PROBE_IMAGE_SIZE)
    for split in SPLITS:
        paths_by_class: dict[str, list[str]] = defaultdict(list)
        labels = dataset.labels[dataset.split_indices[split]]
        for path, label in zip(dataset.list_paths(split), labels, strict=True):
            paths_by_class[dataset.classes[label]].append(path)
        for class_name, paths in paths_by_class.items():
            class_directory = output_directory / split / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            for path in paths[:images_per_class] if split == "train" else paths:
                shutil.copy(path, class_directory)


def run_stages(directory: Path, name: str, stages: str, **values: object) -> ModelResult:
    """Run `stages`, a format string of recipe lines, on the images in `directory`. Return the last model."""
    recipe_file = directory / f"{name}.yaml"
    recipe_file.write_text((RECIPE_HEADER + stages).format(**values), "utf-8")
    with suppress_library_output():
        return plantcompress.run(recipe_file, out=directory / name).models[-1]


def format_result(result: ModelResult, max_size: int) -> str:
    accuracy = format_percent(result.accuracy)
    return accuracy if result.size_bytes <= max_size else f"{accuracy} in {format_size(result.size_bytes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    parser.add_argument("--images-per-class", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--archs", nargs="+", choices=SIZE_BUDGETS, default=list(SIZE_BUDGETS))
    parser.add_argument("--image-size", type=int, default=112, help="Input size in pixels.")
    parser.add_argument("--seconds", type=float, default=15, help="Training time of each model in seconds.")
    args = parser.parse_args()
    configure_logging()

    values = {
        "image_size": args.image_size,
        "probe_image_size": PROBE_IMAGE_SIZE,
        "imagenet_arch": IMAGENET_ARCH,
        "seconds": args.seconds,
    }
    rows = []
    for images_per_class in args.images_per_class:
        directory = args.work / f"{images_per_class}-per-class"
        write_subset(args.data, directory / "images", images_per_class)
        probe = run_stages(directory, "probe", PROBE_STAGES, **values)
        for arch in args.archs:
            max_size = SIZE_BUDGETS[arch]
            row = [str(images_per_class), f"{arch}, {format_size(max_size)}"]
            for index, stages in enumerate(METHOD_STAGES.values()):
                name = f"{arch}-{index}"
                result = run_stages(
                    directory, name, stages + QUANTIZE_STAGE, arch=arch, max_size=max_size, **values
                )
                row.append(format_result(result, max_size))
            rows.append([*row, format_percent(probe.accuracy)])
    print(render_table(["Images per class", "Budget", *METHOD_STAGES, "DINOv2-S probe"], rows))


if __name__ == "__main__":
    main()
