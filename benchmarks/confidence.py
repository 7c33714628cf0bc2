"""Measure calibration and the rejection of unfamiliar images, or compare candidate outlier scores.

    python benchmarks/confidence.py MODEL... --data DATA [--unrelated DIRECTORY]... [--compare]

Each MODEL is an ONNX file or its directory, trained on DATA. Its calibration is fitted again, as in a stage.
The figures are for the test split. With `--compare` they are for the validation split, so that a choice made
from them does not depend on test images.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageColor
from scipy.special import logsumexp
from sklearn.covariance import ShrunkCovariance
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.evaluation.confidence import (
    OUTLIER_REJECTION_FRACTION,
    compute_calibration_error,
    compute_upper_quantile,
)
from plantcompress.evaluation.metrics import extract_features, predict_dataset
from plantcompress.evaluation.onnx_profile import profile_onnx_model
from plantcompress.export.onnx_confidence import (
    apply_calibration,
    remove_outlier_detector,
    serialize_with_features,
)
from plantcompress.formats.calibration import get_detector_shape
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import ImageArray, find_images, read_image, resize_image
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import FloatArray, compute_unsure_mask, softmax
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.stages.calibration import MAX_INLIER_COUNT, extract_detector_features, fit_calibration
from plantcompress.training.outlier_detector import OutlierGroup, train_outlier_detector

IMAGES_PER_KIND = 50
NEGATIVE_COUNT = 100
UNRELATED_COUNT = 400
SIMULATION_COUNT = 200

Outputs = tuple[FloatArray, FloatArray]
"""Logits and features."""
ScoreFunction = Callable[[FloatArray, FloatArray], np.ndarray]
"""Maps logits and features to scores that are higher for less familiar images."""


def draw_figure(kind: str, rng: np.random.Generator) -> Image.Image:
    """Draw a page of text or a chart with matplotlib, which the training outliers do not use."""
    figure = Figure(
        figsize=(2, 2), dpi=128, facecolor=str(rng.choice(["white", "white", "ivory", "lightblue"]))
    )
    if kind == "text":
        lines = [" ".join(rng.choice(str(__doc__).split(), 12)) for _ in range(rng.integers(1, 25))]
        family = rng.choice(["serif", "sans-serif", "monospace"])
        figure.text(0.03, 0.95, "\n".join(lines), size=rng.uniform(5, 24), family=family, va="top")
    else:
        axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
        for _ in range(rng.integers(1, 6)):
            x, y = rng.normal(size=(2, rng.integers(4, 30))).cumsum(axis=1)
            draw_series = (axes.plot, axes.fill, axes.scatter, axes.bar)[rng.integers(4)]
            draw_series(x, y, color=rng.random(3))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def draw_non_plant_images() -> list[Image.Image]:
    """Return equal numbers of CSS colors, Gaussian noise, text and drawings."""
    rng = np.random.default_rng(1)
    images = []
    for color in rng.choice(list(ImageColor.colormap), IMAGES_PER_KIND, replace=False):
        size = rng.choice([16, 64, 256])
        noise = rng.normal(ImageColor.getrgb(color), rng.uniform(10, 80), (size, size, 3))
        images.append(Image.new("RGB", (256, 256), color))
        images.append(Image.fromarray(noise.clip(0, 255).astype(np.uint8)))
        images += [draw_figure("text", rng), draw_figure("drawing", rng)]
    return images


def split_unrelated_paths(directory: Path) -> tuple[list[str], list[str]]:
    """Return disjoint samples of `directory`: the images to give as negatives, and those to measure."""
    paths = np.random.default_rng(0).permutation(list(find_images(directory))).tolist()
    return paths[:NEGATIVE_COUNT], paths[NEGATIVE_COUNT : NEGATIVE_COUNT + UNRELATED_COUNT]


def compute_noise_floor(confidence: FloatArray) -> float:
    """Return the 95th percentile of the calibration error of a perfectly calibrated model."""
    outcomes = np.random.default_rng(0).random((SIMULATION_COUNT, len(confidence))) < confidence
    return float(np.quantile([compute_calibration_error(confidence, correct) for correct in outcomes], 0.95))


class ModelBenchmark:
    """One model without its outlier detector, its dataset, and the unfamiliar images by name."""

    def __init__(self, model_path: Path, data: Path, unrelated_directories: list[Path]) -> None:
        self.name = model_path.name
        self.model = onnx.load(find_model_file(model_path))
        remove_outlier_detector(self.model)
        self.session = OnnxRuntimeSession(serialize_with_features(self.model))
        onnx.helper.set_model_props(self.model, {"classes": self.session.metadata["classes"]})
        image_size = self.session.image_size
        self.data_spec = DataSpec(path=str(data.absolute()), classes=self.session.classes)
        self.dataset = open_dataset(self.data_spec, image_size)
        self.val_images = self.dataset.get_eval_images("val", image_size)
        self.val_outputs = self.extract_outputs(self.val_images.read_images(slice(None)))
        non_plant_images = [resize_image(image, image_size) for image in draw_non_plant_images()]
        self.unfamiliar_images = {"Non-plant": np.stack(non_plant_images)}
        self.negative_paths = {}
        for directory in unrelated_directories:
            name = "/".join(directory.parts[-2:])
            self.negative_paths[name], paths = split_unrelated_paths(directory.absolute())
            self.unfamiliar_images[name] = np.stack([read_image(path, image_size) for path in paths])

    def extract_outputs(self, images: ImageArray) -> Outputs:
        return extract_features(self.session, images.__getitem__, len(images), self.name)

    def calibrate_model(self, dataset: Dataset) -> tuple[onnx.ModelProto, float]:
        """Return a calibrated copy of the model, and the CPU seconds of the fit."""
        gflops = profile_onnx_model(self.model.SerializeToString()).gflops
        labels = self.val_images.map_labels(self.session.classes)
        start_time = time.process_time()
        calibration = fit_calibration(self.session, dataset, gflops, *self.val_outputs, labels)
        cpu_seconds = time.process_time() - start_time
        model = onnx.load_from_string(self.model.SerializeToString())
        apply_calibration(model, calibration)
        return model, cpu_seconds

    def measure_targets(self) -> list[dict[str, str]]:
        """Return a table row for the default calibration, and one for each directory as negatives."""
        rows = [self.measure_row(self.dataset, "none")]
        for name, paths in self.negative_paths.items():
            with tempfile.TemporaryDirectory() as directory:
                for index, path in enumerate(paths):
                    Path(directory, f"{index}{Path(path).suffix}").symlink_to(path)
                spec = self.data_spec.model_copy(update={"negatives": directory})
                negatives = open_dataset(spec, self.session.image_size).negatives
                rows.append(self.measure_row(replace(self.dataset, negatives=negatives), name))
        return rows

    def measure_row(self, dataset: Dataset, negatives_name: str) -> dict[str, str]:
        model, cpu_seconds = self.calibrate_model(dataset)
        session = OnnxRuntimeSession(model.SerializeToString())
        images = dataset.get_eval_images("test", session.image_size)
        predictions = predict_dataset(session, images, self.name)
        correct = predictions.predicted == images.map_labels(session.classes)
        is_unsure = compute_unsure_mask(
            predictions.confidence, predictions.outlier_scores, session.unsure_below
        )
        row = {
            "Model": self.name,
            "Negatives": negatives_name,
            "Accuracy": f"{correct.mean():.1%}",
            "Calibration error": f"{compute_calibration_error(predictions.confidence, correct):.1%}",
            "Noise floor": f"{compute_noise_floor(predictions.confidence):.1%}",
            "Answered": f"{1 - is_unsure.mean():.1%}",
            "Answered accuracy": f"{correct[~is_unsure].mean():.1%}",
        }
        for name, unfamiliar_images in self.unfamiliar_images.items():
            outputs = session.compute_outputs(unfamiliar_images)
            confidence = softmax(outputs.logits).max(axis=1)
            row[name] = (
                f"{compute_unsure_mask(confidence, outputs.outlier_scores, session.unsure_below).mean():.1%}"
            )
        row["Added bytes"] = f"{model.ByteSize() - self.model.ByteSize():,}"
        row["Fit, CPU s"] = f"{cpu_seconds:.1f}"
        return row

    def compare_scores(self) -> list[dict[str, str]]:
        """Return a row for each candidate score, alone, at the detector's validation rejection rate."""
        inliers, outlier_groups = extract_detector_features(self.session, self.dataset, MAX_INLIER_COUNT)
        train_images = self.dataset.get_train_images().sample(MAX_INLIER_COUNT).read_images(slice(None))
        resized_images = [
            resize_image(Image.fromarray(image), self.session.image_size) for image in train_images
        ]
        candidates = fit_distance_scores(*self.extract_outputs(np.stack(resized_images)))
        candidates |= fit_classifier_scores(inliers, outlier_groups, candidates["Low-rank residual"])
        unfamiliar_outputs = [self.extract_outputs(images) for images in self.unfamiliar_images.values()]
        rows = []
        for score_name, compute_scores in candidates.items():
            threshold = compute_upper_quantile(compute_scores(*self.val_outputs), OUTLIER_REJECTION_FRACTION)
            non_plant, *unrelated = [
                (compute_scores(*outputs) > threshold).mean() for outputs in unfamiliar_outputs
            ]
            row = {"Model": self.name, "Score": score_name, "Non-plant": f"{non_plant:.0%}"}
            if unrelated:
                row["Other plants, mean"] = f"{np.mean(unrelated):.0%}"
                row["Other plants, worst"] = f"{min(unrelated):.0%}"
            rows.append(row)
        return rows


def fit_distance_scores(logits: FloatArray, inliers: FloatArray) -> dict[str, ScoreFunction]:
    """Return the candidates that need no outliers, fitted on the outputs for training images."""
    predicted = logits.argmax(axis=1)
    class_means = normalize([inliers[predicted == label].mean(axis=0) for label in np.unique(predicted)])
    covariance = ShrunkCovariance(shrinkage=0.01).fit(inliers)
    subspace = PCA(get_detector_shape(inliers.shape[1])[0], random_state=0).fit(inliers)

    def compute_class_distances(_logits: FloatArray, features: FloatArray) -> np.ndarray:
        return 1 - (normalize(features) @ class_means.T).max(axis=1)

    def compute_residuals(_logits: FloatArray, features: FloatArray) -> np.ndarray:
        return np.square(features - subspace.inverse_transform(subspace.transform(features))).sum(axis=1)

    return {
        "Maximum softmax": lambda logits, _: logsumexp(logits, axis=1) - logits.max(axis=1),
        "Energy": lambda logits, _: -logsumexp(logits, axis=1),
        "Nearest class mean (can exceed 3 KB)": compute_class_distances,
        "Mahalanobis (exceeds 3 KB)": lambda _, features: covariance.mahalanobis(features),
        "Low-rank residual": compute_residuals,
    }


def fit_classifier_scores(
    inliers: FloatArray, outlier_groups: list[OutlierGroup], compute_residuals: ScoreFunction
) -> dict[str, ScoreFunction]:
    """Return the candidates that are trained against generated outliers. They ignore the logits."""
    all_features = np.concatenate([inliers, *(group.features for group in outlier_groups)])
    is_outlier = np.arange(len(all_features)) >= len(inliers)
    deviation = inliers.std(axis=0).mean()
    linear = LogisticRegression(C=0.03, max_iter=500).fit(all_features / deviation, is_outlier)
    detector = train_outlier_detector(inliers, outlier_groups).quantize()

    def compute_linear_scores(_logits: FloatArray, features: FloatArray) -> np.ndarray:
        return linear.decision_function(features / deviation)

    def compute_combined_scores(logits: FloatArray, features: FloatArray) -> np.ndarray:
        scores = (compute_linear_scores, compute_residuals)
        return np.sum([score(logits, features) / score(logits, inliers).std() for score in scores], axis=0)

    return {
        "Linear classifier": compute_linear_scores,
        "Linear classifier and residual": compute_combined_scores,
        "ReLU classifier (the detector)": lambda _, features: detector.compute_scores(features),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--data", type=Path, required=True, help="The models' training data.")
    parser.add_argument("--unrelated", type=Path, action="append", default=[], help="Photos of other plants.")
    parser.add_argument("--compare", action="store_true", help="Compare the candidate scores.")
    args = parser.parse_args()

    rows = []
    for model_path in args.models:
        benchmark = ModelBenchmark(model_path, args.data, args.unrelated)
        rows += benchmark.compare_scores() if args.compare else benchmark.measure_targets()
    print(render_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
