"""Locate the regions of an image that show a class: by sliding windows, or by the peaks of a heat map."""

import math
from dataclasses import dataclass
from itertools import batched, product

import numpy as np
from PIL import Image

from plantcompress.images import resize_image
from plantcompress.inference.session import (
    INFERENCE_BATCH_SIZE,
    FloatArray,
    InferenceSession,
    compute_unsure_mask,
    softmax,
)

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels. The last two are exclusive."""

# The sides of the square windows, as fractions of the image's shorter side.
WINDOW_FRACTIONS = (1, 1 / 2, 1 / 3)
# Enlarging a window by more than this factor gives a blurred input, unlike any training image.
MAX_ENLARGEMENT = 1.4
MAX_WINDOW_FRACTION_OF_AREA = 0.6
MAX_POSITIONS_PER_AXIS = 12
# Two regions may share this fraction of the smaller one's area.
MAX_OVERLAP = 0.2
MAX_REGION_COUNT = 9
PEAK_THRESHOLD = 0.5
# An area that barely crosses `PEAK_THRESHOLD` is noise.
MIN_PEAK_HEIGHT = 0.7


@dataclass(frozen=True)
class Region:
    """A box and its class. `confidence` is that of the box classified alone, or None for a heat map peak."""

    box: Box
    class_index: int
    confidence: float | None = None


def find_window_regions(session: InferenceSession, image: Image.Image) -> list[Region]:
    """Return the windows that are not `unsure` and that the model classifies more clearly than all `image`.

    They are the separate subjects of an image with several, the clearest first. Overlapping windows are
    removed by non-maximum suppression.
    """
    boxes = [(0, 0, *image.size), *_list_windows(image.size, session.image_size)]
    outputs = [
        session.compute_outputs(
            np.stack([resize_image(image.crop(box), session.image_size) for box in batch])
        )
        for batch in batched(boxes, INFERENCE_BATCH_SIZE, strict=False)
    ]
    logits = np.concatenate([output.logits for output in outputs])
    outlier_scores = np.concatenate([output.outlier_scores for output in outputs])
    confidence = softmax(logits).max(axis=1)
    is_sure = ~compute_unsure_mask(confidence, outlier_scores, session.unsure_below)
    # Unlike the confidence, the margin between the two highest logits does not saturate.
    margins = np.ptp(np.sort(logits, axis=1)[:, -2:], axis=1)
    min_margin = margins[0] if is_sure[0] else 0

    regions: list[Region] = []
    for index in np.argsort(-margins, kind="stable"):
        is_separate = all(_compute_overlap(boxes[index], region.box) <= MAX_OVERLAP for region in regions)
        if is_sure[index] and margins[index] > min_margin and is_separate:
            regions.append(Region(boxes[index], int(logits[index].argmax()), float(confidence[index])))
    return regions[:MAX_REGION_COUNT]


def find_peak_regions(heat_map: FloatArray, class_index: int) -> list[Region]:
    """Return the connected areas of `heat_map` (H, W) above `PEAK_THRESHOLD`, the highest peak first."""
    from scipy import ndimage

    components, _ = ndimage.label(heat_map >= PEAK_THRESHOLD)
    areas = sorted(ndimage.find_objects(components), key=lambda area: -heat_map[area].max())
    return [
        Region((columns.start, rows.start, columns.stop, rows.stop), class_index)
        for rows, columns in areas[:MAX_REGION_COUNT]
        if heat_map[rows, columns].max() >= MIN_PEAK_HEIGHT
    ]


def _list_windows(size: tuple[int, int], input_size: int) -> list[Box]:
    """Return square windows that overlap by half, for an image of `size` (width, height)."""
    windows = []
    for fraction in WINDOW_FRACTIONS:
        side = round(fraction * min(size))
        if side * MAX_ENLARGEMENT < input_size or side**2 > MAX_WINDOW_FRACTION_OF_AREA * math.prod(size):
            continue
        lefts, tops = (_list_window_offsets(length, side) for length in size)
        windows += [(left, top, left + side, top + side) for top, left in product(tops, lefts)]
    return windows


def _list_window_offsets(length: int, side: int) -> list[int]:
    position_count = min(round(2 * (length - side) / side) + 1, MAX_POSITIONS_PER_AXIS)
    return [round(offset) for offset in np.linspace(0, length - side, position_count)]


def _compute_overlap(first: Box, second: Box) -> float:
    """Return the area that two boxes share, as a fraction of the smaller box."""
    corners = np.array([first, second])
    shared_sides = (corners[:, 2:].min(axis=0) - corners[:, :2].max(axis=0)).clip(min=0)
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    return float(shared_sides.prod() / areas.min())
