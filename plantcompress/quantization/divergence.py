"""The divergence of a quantized model from its float model: the expected fraction of changed predictions."""

import math

import numpy as np

from plantcompress.data.storage import ImageSubset
from plantcompress.images import ImageArray
from plantcompress.inference.session import FloatArray

SAMPLE_COUNT = 256
# The limit on divergence, as a multiple of `max_drop`. About half of the changed predictions change accuracy,
# so at 5% the accuracy on 250 images has a standard deviation of 1%.
DIVERGENCE_PER_DROP = 5


def sample_divergence_images(images: ImageSubset) -> ImageArray:
    """Return up to `SAMPLE_COUNT` of `images`, with flipped copies if there are fewer."""
    pixels = images.sample(SAMPLE_COUNT).read_images(slice(None))
    flipped_axes = [(), (2,), (1,), (1, 2)][: math.ceil(SAMPLE_COUNT / len(pixels))]
    return np.concatenate([np.flip(pixels, axes) for axes in flipped_axes])[:SAMPLE_COUNT]


def compute_divergence(float_logits: FloatArray, quantized_logits: FloatArray) -> float:
    """Estimate the fraction of predictions that quantization changes, from logits [images, classes].

    Each image's logit error is applied to every image, which has less variance than counting the changes.
    """
    predicted = float_logits.argmax(axis=1)
    changed = [
        (float_logits + error).argmax(axis=1) != predicted for error in quantized_logits - float_logits
    ]
    return float(np.mean(changed))


def compute_tuning_loss(accuracy_drop: float, divergence: float, has_met_max_drop: bool) -> float:
    """Return a value in [0, 1] that is at most `max_drop` if both the drop and the divergence are in limits.

    Every plan that has met `max_drop` ranks before every other, so divergence never causes a missed budget.
    """
    if has_met_max_drop:
        return divergence / DIVERGENCE_PER_DROP
    return (1 + accuracy_drop) / 2
