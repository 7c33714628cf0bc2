"""The sizes of progressive resizing that a network accepts."""

import torch

from plantcompress.models.model import Model
from plantcompress.training.resolution import list_progressive_sizes


def list_training_sizes(model: Model, augment: str, from_scratch: bool) -> list[int]:
    """Return the progressive sizes, in pixels, on which `model` runs. The last is its deployed size.

    Many transformers accept one size, or only multiples of their patch size.
    """
    image_sizes = list_progressive_sizes(model.metadata.image_size, augment, from_scratch)
    reduced_sizes = set(image_sizes) - {image_sizes[-1]}
    rejected_sizes = {size for size in reduced_sizes if not _accepts_image_size(model, size)}
    return [size for size in image_sizes if size not in rejected_sizes]


@torch.no_grad()
def _accepts_image_size(model: Model, image_size: int) -> bool:
    try:
        model.network.eval()(torch.zeros(2, 3, image_size, image_size))
    except RuntimeError, AssertionError, ValueError:
        return False
    return True
