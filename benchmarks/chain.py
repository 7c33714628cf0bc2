"""Time a default teacher, student, prune and quantize chain on 500 photos, and the optimizer against AdamW.

    python benchmarks/chain.py data/plantvillage/train --work DIR

The chain is one command with an empty cache, timed from start-up to report; the teacher's weights must
already be downloaded. The optimizers then train the student's architecture in alternation, in float32.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path
from statistics import median

from inputs import CLI_COMMAND, measure_command

from plantcompress import open_report
from plantcompress.formats.report import Report
from plantcompress.reporting.markdown import render_table

PHOTO_COUNT = 500
CLASS_COUNT = 5
STUDENT_ARCH = "leafnet2-s"
TEACHER_OPTIONS = {
    "mobilenet": ["--arch", "mobilenetv3_small_100"],
    "dinov2": ["--arch", "dinov2-s", "--freeze", "encoder"],
}
OPTIMIZER_OPTIONS = {"Default": [], "AdamW": ["--optimizer", "adamw"]}
OPTIMIZER_ROUND_COUNT = 2


def copy_photos(source_directory: Path, output_directory: Path) -> None:
    """Copy `PHOTO_COUNT` random photos, in equal numbers from the `CLASS_COUNT` largest class directories."""
    files_by_class = {path.name: sorted(path.iterdir()) for path in sorted(source_directory.glob("*/"))}
    class_names = sorted(files_by_class, key=lambda name: -len(files_by_class[name]))[:CLASS_COUNT]
    rng = random.Random(0)
    for class_name in class_names:
        class_directory = output_directory / class_name
        class_directory.mkdir(parents=True)
        for file in rng.sample(files_by_class[class_name], PHOTO_COUNT // CLASS_COUNT):
            shutil.copy(file, class_directory)


def run_chain(stage_arguments: list[str], photo_directory: Path) -> tuple[float, Report]:
    """Run `chain` with an empty cache. Return its seconds and its report."""
    directory = Path(tempfile.mkdtemp(dir=photo_directory.parent))
    command = [*CLI_COMMAND, "chain", "--data", str(photo_directory), "--out", "run", *stage_arguments]
    seconds = measure_command(command, directory).seconds
    return seconds, open_report(directory / "run")


def time_default_chain(teacher: str, photo_directory: Path) -> str:
    """Return the table of each stage's time and accuracy."""
    stage_arguments = ["train", *TEACHER_OPTIONS[teacher], "distill", "--arch", STUDENT_ARCH]
    seconds, report = run_chain([*stage_arguments, "prune", "quantize"], photo_directory)
    rows = [
        [model.name, f"{model.stage_seconds:.1f}", str(len(model.history)), f"{model.accuracy:.1%}"]
        for model in report.models
    ]
    stage_seconds = sum(model.stage_seconds or 0 for model in report.models)
    rows.append(["Start-up, data and report", f"{seconds - stage_seconds:.1f}", "", ""])
    rows.append(["Total", f"{seconds:.1f}", "", ""])
    return render_table(["Stage", "Seconds", "Epochs", "Test accuracy"], rows)


def compare_optimizers(epochs: int, photo_directory: Path) -> str:
    """Return the table of the median stage time with each optimizer."""
    stage_arguments = ["train", "--arch", STUDENT_ARCH, "--precision", "float32", "--epochs", str(epochs)]
    stage_seconds: dict[str, list[float]] = {name: [] for name in OPTIMIZER_OPTIONS}
    for _ in range(OPTIMIZER_ROUND_COUNT):
        for name, options in OPTIMIZER_OPTIONS.items():
            _, report = run_chain([*stage_arguments, *options], photo_directory)
            stage_seconds[name].append(report.models[0].stage_seconds or 0)
    medians = {name: median(values) for name, values in stage_seconds.items()}
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / medians['AdamW']:.2f}x"] for name, seconds in medians.items()
    ]
    return render_table(["Optimizer", f"Stage seconds, {epochs} epochs", "Against AdamW"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory with one subdirectory for each class.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for the photos and the runs.")
    parser.add_argument("--teacher", choices=TEACHER_OPTIONS, default="mobilenet")
    parser.add_argument("--only", choices=("chain", "optimizers"), help="Run one of the two measurements.")
    parser.add_argument("--epochs", type=int, default=20, help="Epochs of each optimizer's stage.")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    photo_directory = Path(tempfile.mkdtemp(dir=args.work), "photos").absolute()
    copy_photos(args.data, photo_directory)
    if args.only != "optimizers":
        print(time_default_chain(args.teacher, photo_directory), flush=True)
    if args.only != "chain":
        print(compare_optimizers(args.epochs, photo_directory))


if __name__ == "__main__":
    main()
