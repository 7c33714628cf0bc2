"""Classify image files and directories."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from plantcompress.concurrency import get_cpu_count, map_in_threads
from plantcompress.console import log_warning
from plantcompress.errors import InputError
from plantcompress.images import ImageArray, ImageDecodeError, read_image, scan_directory
from plantcompress.inference.runtimes import open_session
from plantcompress.inference.session import (
    INFERENCE_BATCH_SIZE,
    OUTLIER_THRESHOLD,
    InferenceSession,
    compute_unsure_mask,
    get_top_k_indices,
    softmax,
)

# A few images are split into smaller batches, so that every thread has work.
MIN_BATCHES_PER_THREAD = 4
MAX_SKIP_WARNINGS = 10


@dataclass(frozen=True)
class ClassProbability:
    """A class and its softmax probability."""

    label: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    """The result for one image. `top` lists the most probable classes, starting with `label`."""

    path: str
    label: str
    confidence: float
    unsure: bool
    """Whether `confidence` is below the threshold, or the image is an outlier."""
    top: list[ClassProbability]
    outlier: bool = False
    """Whether the image is unlike the training images."""


@dataclass(frozen=True)
class SkippedFile:
    """A file or subdirectory that was not classified, and the reason."""

    path: str
    error: str


def predict_images(
    model: Path, sources: list[Path], top: int = 1, min_confidence: float | None = None
) -> list[Prediction]:
    """Return the predictions of `classify_files`, without the skipped files."""
    return classify_files(model, sources, top, min_confidence)[0]


def classify_files(
    model: Path, sources: list[Path], top: int = 1, min_confidence: float | None = None
) -> tuple[list[Prediction], list[SkippedFile]]:
    """Classify the image files and directories in `sources`, keeping the `top` most probable classes.

    `min_confidence` replaces the model's `unsure_below`. An unreadable file raises `InputError` if it is
    itself in `sources`. One that was found in a directory is skipped with a warning.
    """
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence must be between 0 and 1, not {min_confidence}.")
    session = open_session(model)
    unsure_below = session.unsure_below if min_confidence is None else min_confidence
    explicit_paths = {str(source) for source in sources}
    paths, skip_reasons = _list_image_paths(sources)

    def predict_files(batch_paths: Sequence[str]) -> list[Prediction]:
        readable_paths = []
        images = []
        for path in batch_paths:
            try:
                images.append(read_image(path, session.image_size))
                readable_paths.append(path)
            except ImageDecodeError as error:
                if path in explicit_paths:
                    raise InputError(f"{path}: cannot decode this image: {error}.") from None
                skip_reasons[path] = str(error)
        if not images:
            return []
        return _predict_batch(
            session, readable_paths, np.stack(images), top_k=max(top, 1), unsure_below=unsure_below
        )

    min_batch_count = MIN_BATCHES_PER_THREAD * get_cpu_count()
    batch_size = max(1, min(INFERENCE_BATCH_SIZE, len(paths) // min_batch_count))
    batches = list(batched(paths, batch_size, strict=False))
    predictions = []
    for batch_predictions in map_in_threads(predict_files, batches):
        predictions.extend(batch_predictions)
    skipped_files = [SkippedFile(path, reason) for path, reason in sorted(skip_reasons.items())]
    _warn_about_skipped_files(skipped_files)
    if not predictions:
        raise InputError(f"{', '.join(sorted(explicit_paths))}: no readable images found.")
    return predictions, skipped_files


def _list_image_paths(sources: list[Path]) -> tuple[list[str], dict[str, str]]:
    """Return the image paths of `sources` and, by path, the reason for skipping each other file."""
    paths: list[str] = []
    skip_reasons: dict[str, str] = {}
    for source in sources:
        if source.is_dir():
            scan = scan_directory(source)
            paths.extend(scan.image_paths)
            skip_reasons.update(scan.skipped)
        else:
            paths.append(str(source))
    return paths, skip_reasons


def _warn_about_skipped_files(skipped_files: list[SkippedFile]) -> None:
    for file in skipped_files[:MAX_SKIP_WARNINGS]:
        log_warning(f"Skipped {file.path}: {file.error}.")
    if len(skipped_files) > MAX_SKIP_WARNINGS:
        log_warning(f"Skipped {len(skipped_files):,} files in all; `predict --json` lists them.")


def _predict_batch(
    session: InferenceSession, paths: list[str], images: ImageArray, top_k: int, unsure_below: float
) -> list[Prediction]:
    """Classify `images` (N, H, W, 3), which were read from the N `paths`."""
    outputs = session.compute_outputs(images)
    probabilities = softmax(outputs.logits)
    top_indices = get_top_k_indices(probabilities, top_k)
    top_probabilities = np.take_along_axis(probabilities, top_indices, axis=1)
    is_unsure = compute_unsure_mask(top_probabilities[:, 0], outputs.outlier_scores, unsure_below)
    predictions = []
    for row, path in enumerate(paths):
        top_classes = [
            ClassProbability(label=session.classes[index], confidence=confidence)
            for index, confidence in zip(
                top_indices[row].tolist(), top_probabilities[row].tolist(), strict=True
            )
        ]
        prediction = Prediction(
            path=path,
            label=top_classes[0].label,
            confidence=top_classes[0].confidence,
            unsure=bool(is_unsure[row]),
            top=top_classes,
            outlier=bool(outputs.outlier_scores[row] > OUTLIER_THRESHOLD),
        )
        predictions.append(prediction)
    return predictions
