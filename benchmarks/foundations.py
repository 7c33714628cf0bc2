"""Count the costs of the plant-monitoring paper's seven architectures at 224 px, and run each in a recipe.

    python benchmarks/foundations.py --work DIR

The run uses random weights and synthetic 32 px images, so it shows only that every step works.
"""

import argparse
import json
from itertools import cycle
from pathlib import Path
from typing import Any

import plantcompress
from plantcompress.console import configure_logging
from plantcompress.data.synthetic import write_synthetic_dataset
from plantcompress.pipeline.cost_model import get_compute_cost
from plantcompress.reporting.markdown import render_table

TEACHER_ARCHITECTURES = ["bioclip-2", "plantclef-2024", "dinov3-vit-l"]
STUDENT_ARCHITECTURES = ["dinov3-convnext-t", "dinov3-convnext-s", "dinov3-vit-s", "dinov3-vit-s-plus"]
DATASET_NAME = "leaves"


def build_recipe() -> dict[str, Any]:
    """Return a recipe that probes each teacher and distills each student, in stages named after `arch`."""
    stages = [{"train": {"name": arch, "arch": arch, "freeze": "encoder"}} for arch in TEACHER_ARCHITECTURES]
    for arch, teacher in zip(STUDENT_ARCHITECTURES, cycle(TEACHER_ARCHITECTURES)):
        stages.append({"distill": {"name": arch, "arch": arch, "teacher": teacher, "optimizer": "adamw"}})
    return {
        "data": {"path": DATASET_NAME, "image_size": 32},
        "defaults": {"pretrained": False, "epochs": 1, "views": 1},
        "stages": stages,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="Directory for inputs and outputs.")
    args = parser.parse_args()
    configure_logging()

    work_directory = args.work.absolute()
    write_synthetic_dataset(work_directory / DATASET_NAME, images_per_class=8)
    recipe_file = work_directory / "foundations.yaml"
    recipe_file.write_text(json.dumps(build_recipe()))
    report = plantcompress.run(recipe_file, out=work_directory / "run")

    rows = []
    for model in report.models:
        cost = get_compute_cost(arch=model.name, width=None, image_size=224, classes=["one class"])
        row = [
            model.name,
            f"{cost.parameter_count / 1e6:.1f} M",
            f"{cost.gflops:.1f}",
            f"{model.size_bytes / 1e6:,.0f} MB",
            f"{model.latency_ms:.0f} ms",
        ]
        rows.append(row)
    headings = ["Architecture", "Parameters", "GFLOPs at 224 px", "File", "Latency at 32 px"]
    print(render_table(headings, rows))


if __name__ == "__main__":
    main()
