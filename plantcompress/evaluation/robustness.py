"""Accuracy under common image corruptions: JPEG compression, blur and exposure changes."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from plantcompress.data.storage import ImageSubset
from plantcompress.evaluation.metrics import predict_dataset
from plantcompress.images import ImageArray
from plantcompress.inference.session import InferenceSession

Corruption = Callable[[Image.Image], Image.Image]

ROBUSTNESS_SAMPLE_COUNT = 500
# A reduced sample has at least this many images, and at least this cost under each corruption.
MIN_REDUCED_SAMPLE_COUNT = 32
MIN_REDUCED_SAMPLE_GFLOPS = 100
JPEG_QUALITY = 75
IMAGE_WIDTH_PER_BLUR_RADIUS = 160


def _compress_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return Image.open(buffer)


def _apply_gaussian_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius=image.width / IMAGE_WIDTH_PER_BLUR_RADIUS))


def _scale_brightness(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


CORRUPTIONS: dict[str, Corruption] = {
    "jpeg": _compress_jpeg,
    "blur": _apply_gaussian_blur,
    "dark": partial(_scale_brightness, factor=0.7),
    "bright": partial(_scale_brightness, factor=1.3),
}


def compute_reduced_sample_count(test_count: int, gflops: float) -> int:
    """Return a sample size at which all corruptions cost about one pass over `test_count` images.

    `gflops` is the model's cost for each image. A model with a low cost keeps the full sample.
    """
    sample_count = max(
        test_count // len(CORRUPTIONS), int(MIN_REDUCED_SAMPLE_GFLOPS / gflops), MIN_REDUCED_SAMPLE_COUNT
    )
    return min(sample_count, ROBUSTNESS_SAMPLE_COUNT)


def compute_corruption_accuracies(
    session: InferenceSession, images: ImageSubset, model_name: str
) -> dict[str, float]:
    """Return the accuracy on `images` under each of `CORRUPTIONS`. `model_name` labels the progress."""
    labels = images.map_labels(session.classes)
    accuracies = {}
    for name, corruption in CORRUPTIONS.items():
        transform = partial(_corrupt_batch, corruption)
        predictions = predict_dataset(session, images, f"{model_name}: evaluating under {name}", transform)
        accuracies[name] = float((predictions.predicted == labels).mean())
    return accuracies


def _corrupt_batch(corruption: Corruption, batch: ImageArray) -> ImageArray:
    return np.stack([np.asarray(corruption(Image.fromarray(image))) for image in batch])
