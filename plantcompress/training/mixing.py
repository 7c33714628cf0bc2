"""CutMix (Yun et al. 2019) and mixup (Zhang et al. 2018), as one operation on tensors of fixed shape.

Within a square, each image is blended with the previous one of its batch. CutMix has a small square and a
weight of 1; mixup has the whole image and a smaller weight.
"""

import numpy as np
import torch
from torch import Tensor

CUTMIX_FRACTION = 2 / 3
MAX_CUTMIX_AREA = 0.5
MIXUP_ALPHA = 0.4


def sample_mixing_params(probability: float, step_count: int, rng: np.random.Generator) -> Tensor:
    """Return float32 [step_count, 4]: the square's top, left and size as fractions, and the weight."""
    is_mixed = rng.random(step_count) < probability
    is_cutmix = rng.random(step_count) < CUTMIX_FRACTION
    size = np.where(is_cutmix, np.sqrt(rng.uniform(0, MAX_CUTMIX_AREA, step_count)), 1)
    top, left = rng.random((2, step_count)) * (1 - size)
    weight = np.where(is_cutmix, 1, rng.beta(MIXUP_ALPHA, MIXUP_ALPHA, step_count)) * is_mixed
    return torch.from_numpy(np.stack([top, left, size, weight], axis=1)).float()


def mix_images(images: Tensor, params: Tensor) -> Tensor:
    """Mix float `images` [batch, size, size, 3] in place by one row of `sample_mixing_params`.

    Return the fraction of each image that now comes from the previous one, as a scalar.
    """
    top, left, size, weight = params
    image_size = images.shape[1]
    centers = (torch.arange(image_size, device=images.device) + 0.5) / image_size
    is_in_rows = (centers > top) & (centers < top + size)
    is_in_columns = (centers > left) & (centers < left + size)
    # A weight for each channel vectorizes on a CPU; broadcasting over three channels does not.
    weights = (weight * (is_in_rows[:, None] & is_in_columns))[:, :, None].repeat(1, 1, 3)
    images.lerp_(images.roll(1, dims=0), weights)
    return weights.mean()
