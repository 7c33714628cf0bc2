"""Estimate each effect that the plant-monitoring paper claims, with a 95% interval, from `small-grid` runs.

    python benchmarks/paper_claims.py RUN...

Each RUN needs its models and its data. An effect is a paired difference for each seed and test image. Its
interval covers the variance of both, with the Welch-Satterthwaite degrees of freedom.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy import stats
from sklearn.metrics import silhouette_samples

from plantcompress.console import configure_logging
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.evaluation.metrics import extract_features
from plantcompress.export.onnx_confidence import serialize_with_features
from plantcompress.formats.bitset import decode_bitset
from plantcompress.formats.report import ModelResult, Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.recipe.loader import load_recipe
from plantcompress.reporting.lineage import select_headline_model
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.pairing import count_test_images

type Scores = NDArray[np.float64]
"""One value for each seed and test image, as [seed count, image count]."""


@dataclass(frozen=True)
class GridRun:
    directory: RunDirectory
    report: Report
    dataset: Dataset

    def list_students(self, teacher: ModelResult, is_pretrained: bool) -> list[ModelResult]:
        """Return one student for each seed."""
        students = self.report.select("student")
        return [
            model for model in students if model.teacher == teacher.name and model.pretrained == is_pretrained
        ]

    def list_controls(self, students: list[ModelResult]) -> list[ModelResult]:
        return [self.report.model(str(student.control)) for student in students]

    def read_accuracy(self, models: list[ModelResult]) -> Scores:
        """Return 100 for a correct prediction and 0 for an error."""
        image_count = count_test_images(self.report.data)
        return 100.0 * np.array([decode_bitset(model.correct, image_count) for model in models])

    def compute_silhouette(self, models: list[ModelResult]) -> Scores:
        """Return the silhouette coefficients, times 100, of the features that t-SNE draws."""
        rows = []
        for model in models:
            proto = onnx.load(self.directory.get_model_directory(model.name).onnx_file)
            session = OnnxRuntimeSession(serialize_with_features(proto))
            images = self.dataset.get_eval_images("test", session.image_size)
            _, features = extract_features(session, images.read_images, len(images), model.name)
            rows.append(silhouette_samples(features, images.labels, metric="cosine"))
        return 100.0 * np.array(rows)


def open_grid_run(path: Path) -> GridRun:
    directory = RunDirectory(path)
    data_spec = load_recipe([directory.recipe_file]).spec.data
    return GridRun(directory, directory.read_report(), open_dataset(data_spec, data_spec.image_size))


def compute_effects(run: GridRun) -> dict[str, Scores]:
    """Return the paired differences by name. A gain from distillation is the mean over the teachers."""
    teachers = run.report.select("teacher")
    best_teacher = select_headline_model(run.report, "teacher")
    gains = {}
    control_accuracy = {}
    for is_pretrained in (False, True):
        student_lists = [run.list_students(teacher, is_pretrained) for teacher in teachers]
        student_accuracy = np.mean([run.read_accuracy(students) for students in student_lists], axis=0)
        control_accuracy[is_pretrained] = run.read_accuracy(run.list_controls(student_lists[0]))
        gains[is_pretrained] = student_accuracy - control_accuracy[is_pretrained]
    pretraining_gain = control_accuracy[True] - control_accuracy[False]
    students = run.list_students(best_teacher, is_pretrained=True)
    controls = run.list_controls(students)
    return {
        "Control from scratch": control_accuracy[False],
        "Pretrained control": control_accuracy[True],
        "Gain from distillation, pretrained": gains[True],
        "Gain from distillation, from scratch": gains[False],
        "Pretrained student minus its teacher": run.read_accuracy(students)
        - run.read_accuracy([best_teacher]),
        "Gain from pretraining": pretraining_gain,
        "That minus the gain from distillation": pretraining_gain - gains[False],
        "Silhouette, student minus control": run.compute_silhouette(students)
        - run.compute_silhouette(controls),
    }


def compute_margin(scores: Scores) -> float:
    """Return half the width of the 95% interval of the mean of `scores`."""
    counts = np.array(scores.shape)
    variances = np.array([scores.mean(axis=1).var(ddof=1), scores.mean(axis=0).var(ddof=1)]) / counts
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variances.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="Run directories of `small-grid`.")
    args = parser.parse_args()
    configure_logging()

    for path in args.runs:
        effects = compute_effects(open_grid_run(path))
        rows = [
            [name, f"{scores.mean():+.1f}", f"{compute_margin(scores):.1f}"]
            for name, scores in effects.items()
        ]
        print(f"{path.name}\n\n{render_table(['Effect', 'Points', '95% margin'], rows)}\n")


if __name__ == "__main__":
    main()
