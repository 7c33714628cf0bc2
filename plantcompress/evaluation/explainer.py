"""Explain a model's prediction for one image file, with a heat map and marked regions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from plantcompress.evaluation.regions import WINDOW_FRACTIONS, Region, find_peak_regions, find_window_regions
from plantcompress.evaluation.saliency import create_saliency_method, scale_heat_map
from plantcompress.images import decode_image, read_image, resize_image
from plantcompress.inference.runtimes import open_session
from plantcompress.inference.session import FloatArray, softmax

# Small images are enlarged to this longer side, in pixels, and large ones reduced.
THUMBNAIL_SIZE = 256
LARGE_THUMBNAIL_SIZE = 512


@dataclass(frozen=True)
class Explanation:
    """`heat_map` (H, W), in [0, 1], and the boxes of `regions` are in the pixels of `thumbnail`."""

    thumbnail: Image.Image
    heat_map: FloatArray
    regions: list[Region]


class Explainer:
    """Explains the predictions of `model`, an exported file or a model directory. Thread-safe."""

    def __init__(self, model: Path) -> None:
        self.session = open_session(model)
        self.method = create_saliency_method(model, self.session)

    def explain_class(self, path: str, class_index: int) -> Explanation:
        """Return the evidence for `class_index` in the image at `path`, without regions."""
        image = decode_image(path, self.session.image_size)
        thumbnail = _create_thumbnail(image, THUMBNAIL_SIZE)
        return Explanation(thumbnail, self.compute_heat_map(image, class_index, thumbnail.size), regions=[])

    def explain_regions(self, path: str, class_index: int) -> Explanation:
        """Return the regions of the image at `path`, whose predicted class is `class_index`.

        An image with several subjects gets a region and a heat map for each, of that region's own class.
        Otherwise the regions are the peaks of the heat map of `class_index`.
        """
        image = decode_image(path, round(self.session.image_size / min(WINDOW_FRACTIONS)))
        thumbnail = _create_thumbnail(image, LARGE_THUMBNAIL_SIZE)
        windows = find_window_regions(self.session, image)
        if all(window.class_index == class_index for window in windows):
            heat_map = self.compute_heat_map(image, class_index, thumbnail.size)
            return Explanation(thumbnail, heat_map, find_peak_regions(heat_map, class_index))

        heat_map = np.zeros((thumbnail.height, thumbnail.width), np.float32)
        scales = np.tile(np.divide(thumbnail.size, image.size), 2)
        regions = []
        for window in windows:
            left, top, right, bottom = (scales * window.box).round().astype(int).tolist()
            area = heat_map[top:bottom, left:right]
            if area.size:
                size = (area.shape[1], area.shape[0])
                window_map = self.compute_heat_map(image.crop(window.box), window.class_index, size)
                np.maximum(area, window_map, out=area)
            regions.append(Region((left, top, right, bottom), window.class_index, window.confidence))
        return Explanation(thumbnail, heat_map, regions)

    def compute_heat_map(self, image: Image.Image, class_index: int, size: tuple[int, int]) -> FloatArray:
        """Return the support for `class_index` in `image`, in [0, 1], at `size` (width, height)."""
        evidence = self.method.compute_evidence(resize_image(image, self.session.image_size), class_index)
        return scale_heat_map(evidence, size)

    def compute_rotated_probabilities(self, path: str) -> FloatArray:
        """Return the probabilities (4, classes) of the image at `path`, rotated by each right angle."""
        image = read_image(path, self.session.image_size)
        return softmax(self.session.compute_logits(np.stack([np.rot90(image, turns) for turns in range(4)])))


def _create_thumbnail(image: Image.Image, longer_side: int) -> Image.Image:
    width, height = (max(1, round(side * longer_side / max(image.size))) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)
