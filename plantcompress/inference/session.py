"""The interface that every runtime implements, and the post-processing of its logits."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from plantcompress.formats.bitset import BoolArray
from plantcompress.images import ImageArray

FloatArray = NDArray[np.float32]

INFERENCE_BATCH_SIZE = 8
# Up to this k, repeated argmax is faster than sorting every row.
MAX_ARGMAX_TOP_K = 8
# An image with a higher outlier score is unlike the training images. Each detector is scaled to this value.
OUTLIER_THRESHOLD = 1.0


@dataclass(frozen=True)
class SessionOutputs:
    """A model's outputs for N images."""

    logits: FloatArray
    """Shape (N, classes)."""
    outlier_scores: FloatArray
    """Shape (N,). All zero if the model has no outlier detector."""


class InferenceSession(Protocol):
    """A model loaded in a runtime. Several threads may share one session.

    An implementation that subclasses this protocol inherits `classes`, `unsure_below` and, for a model
    without an outlier detector, `compute_outputs`.
    """

    image_size: int
    """Height and width of the input, in pixels."""
    runtime: str
    """Name and version of the runtime, as written to reports."""
    metadata: dict[str, str]
    """The key-value metadata of the model file."""

    @cached_property
    def classes(self) -> list[str]:
        """Class names, in the order of the logits."""
        return list(json.loads(self.metadata["classes"]))

    @cached_property
    def unsure_below(self) -> float:
        """The confidence threshold below which a prediction is marked `unsure`."""
        return float(self.metadata.get("unsure_below", 0))

    def compute_logits(self, images: ImageArray) -> FloatArray:
        """Map uint8 RGB `images` of shape (N, image_size, image_size, 3) to logits of shape (N, classes)."""
        ...

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        """Return the logits and the outlier scores of `images`, which are as for `compute_logits`."""
        return SessionOutputs(self.compute_logits(images), np.zeros(len(images), np.float32))


class FeatureSession(InferenceSession, Protocol):
    """A session that also exposes the input of the classifier head, for fitting an outlier detector."""

    def compute_features(self, images: ImageArray) -> tuple[FloatArray, FloatArray]:
        """Return the logits (N, classes) and the head's input (N, feature count) of `images`."""
        ...


def compute_unsure_mask(confidence: FloatArray, outlier_scores: FloatArray, unsure_below: float) -> BoolArray:
    """Return which images have a low `confidence` or a high outlier score. The arrays have shape (N,)."""
    # Negated, so that an output that is not a number is unsure.
    return ~((confidence >= unsure_below) & (outlier_scores <= OUTLIER_THRESHOLD))


def get_top_k_indices(scores: FloatArray, k: int) -> NDArray[np.int64]:
    """Return the indices of the `k` highest `scores` (N, classes) in each row, in descending score order.

    The result has shape (N, min(k, classes)). Ties go to the lower index.
    """
    if k > MAX_ARGMAX_TOP_K:
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]
    remaining_scores = scores.copy()
    row_indices = np.arange(len(scores))
    columns = []
    for _ in range(min(k, scores.shape[1])):
        max_indices = remaining_scores.argmax(axis=1)
        remaining_scores[row_indices, max_indices] = -np.inf
        columns.append(max_indices)
    return np.stack(columns, axis=1)


def softmax(logits: FloatArray) -> FloatArray:
    """Convert `logits` to probabilities along the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))
