"""Sample and apply augmentations. `images` are uint8 [batch, height, width, 3].

A view is one fixed `AugmentationParams` applied to every image. Because a view is deterministic, the outputs
of a teacher or a frozen encoder on it can be cached.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from plantcompress.models.model import move_to_device
from plantcompress.training.augmentation_spec import AUGMENTATION_SPECS, AugmentationSpec
from plantcompress.training.transform_kernels import (
    QUARTER_TURN_COUNT,
    ImageTransforms,
    adjust_lighting,
    copy_oriented_pixels,
    resize_images,
)

# A CPU resizes the crops of one size in one call. Their positions are continuous.
CROP_SIZE_COUNT = 6
MIN_JPEG_QUALITY = 55
MAX_JPEG_QUALITY = 95
# This many consecutive images share a quality, so that libjpeg encodes them in one call.
IMAGES_PER_JPEG_QUALITY = 32
MIN_CONTRAST_GAIN = 0.78
MAX_CONTRAST_GAIN = 1.22
MAX_BRIGHTNESS_OFFSET = 12

type Policy = list[tuple[float, v2.Transform]]
"""A sequence of transforms, each with its probability."""


@dataclass(frozen=True)
class AugmentationParams:
    """A geometric transform or a seeded policy. The default is the whole image, as at inference.

    `crop_fraction`, `top` and `left` are fractions of the stored image size. `policy` is a key of `POLICIES`.
    """

    crop_fraction: float = 1.0
    top: float = 0.0
    left: float = 0.0
    flip: bool = False
    quarter_turns: int = 0
    policy: str | None = None
    policy_seed: int = 0


def _create_flip_affine_policy(probability: float) -> Policy:
    bilinear = v2.InterpolationMode.BILINEAR
    return [
        (probability, v2.RandomHorizontalFlip(p=1)),
        (probability, v2.RandomVerticalFlip(p=1)),
        (probability, v2.RandomAffine(degrees=0, shear=10, interpolation=bilinear)),
        (probability, v2.RandomAffine(degrees=0, scale=(0.8, 1.2), interpolation=bilinear)),
    ]


# The papers' policies, by image size. Where a paper names a transform without its magnitude, we chose it.
POLICIES: dict[str, Callable[[int], Policy]] = {
    "diseasedcnn": lambda image_size: [
        *_create_flip_affine_policy(0.5),
        (0.25, v2.ElasticTransform(alpha=image_size / 4, sigma=image_size / 32)),
    ],
    "deepcnn": lambda image_size: [
        *_create_flip_affine_policy(0.4),
        (0.4, v2.RandomAffine(degrees=0, translate=(0.1, 0.1))),
    ],
    "plant-monitoring": lambda image_size: [
        (1, v2.RandomResizedCrop(image_size, scale=(0.4, 1))),
        (0.5, v2.RandomHorizontalFlip(p=1)),
        (0.8, v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)),
    ],
}


def sample_transforms(
    spec: AugmentationSpec, count: int, dataset_size: int, rng: np.random.Generator
) -> Tensor:
    """Draw a transform for each of `count` images. Return float32 [count, field of `ImageTransforms`]."""

    def draw_uniform() -> Tensor:
        return torch.from_numpy(rng.random(count)).float()

    is_fully_augmented = draw_uniform() <= spec.compute_full_probability(dataset_size)
    is_jittered = is_fully_augmented & spec.has_jitter
    is_compressed = is_fully_augmented & (draw_uniform() < spec.jpeg_probability)
    is_rotated = draw_uniform() < spec.rotation_probability
    crop_fractions = rng.choice(np.linspace(spec.min_crop_fraction, 1, CROP_SIZE_COUNT), count)
    crop_fraction = torch.from_numpy(crop_fractions).float().where(is_fully_augmented, 1)
    qualities = torch.from_numpy(rng.integers(MIN_JPEG_QUALITY, MAX_JPEG_QUALITY + 1, count))
    gain, offset = _sample_lighting(count, rng)
    transforms = ImageTransforms(
        crop_fraction=crop_fraction,
        top=draw_uniform() * (1 - crop_fraction),
        left=draw_uniform() * (1 - crop_fraction),
        flip=draw_uniform() < spec.flip_probability,
        quarter_turns=torch.from_numpy(rng.integers(QUARTER_TURN_COUNT, size=count)) * is_rotated,
        jpeg_quality=qualities[torch.arange(count) // IMAGES_PER_JPEG_QUALITY] * is_compressed,
        gain=gain.where(is_jittered, 1),
        offset=offset * is_jittered,
    )
    return torch.stack([values.float() for values in transforms], dim=1)


def stack_view_transforms(views: list[AugmentationParams]) -> Tensor:
    """Return `views`, without their policies, in the format of `sample_transforms`."""
    return torch.tensor(
        [[view.crop_fraction, view.top, view.left, view.flip, view.quarter_turns, 0, 1, 0] for view in views],
        dtype=torch.float32,
    )


def sample_augmentation_params(rng: np.random.Generator, augment: str) -> AugmentationParams:
    """Draw a view for a value of the recipe key `augment`."""
    if augment in POLICIES:
        return AugmentationParams(policy=augment, policy_seed=int(rng.integers(2**32)))
    transform = ImageTransforms(
        *sample_transforms(AUGMENTATION_SPECS[augment], count=1, dataset_size=1, rng=rng)[0]
    )
    return AugmentationParams(
        crop_fraction=float(transform.crop_fraction),
        top=float(transform.top),
        left=float(transform.left),
        flip=bool(transform.flip),
        quarter_turns=int(transform.quarter_turns),
    )


def list_fixed_views(view_count: int, augment: str) -> list[AugmentationParams]:
    """Return `view_count` deterministic views. The first is the identity; `augment` "none" has no other."""
    views = [AugmentationParams()]
    if augment != "none":
        for seed in range(1, view_count):
            views.append(sample_augmentation_params(np.random.default_rng(seed), augment))
    return views


def apply_augmentation(images: Tensor, params: AugmentationParams, image_size: int) -> Tensor:
    """Transform square `images` by `params`, and return them as [batch, image_size, image_size, 3]."""
    images = apply_policy(images, params)
    images = _crop_images(images, params)
    images = resize_images(images, image_size)
    return _flip_and_rotate(images, params.flip, params.quarter_turns)


def apply_policy(images: Tensor, params: AugmentationParams) -> Tensor:
    """Apply any `params.policy` as a function of its seed, so teacher and student get identical inputs."""
    if params.policy is None:
        return images
    image_size = images.shape[1]
    channels_first = images.permute(0, 3, 1, 2)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(params.policy_seed)
        for probability, transform in POLICIES[params.policy](image_size):
            if torch.rand(()) < probability:
                channels_first = transform(channels_first.contiguous())
    return channels_first.permute(0, 2, 3, 1)


def jitter_brightness_contrast(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a random gain and offset to each image."""
    gain, offset = move_to_device(_sample_lighting(len(images), rng), images.device)
    return adjust_lighting(images.float(), gain, offset).byte()


def _sample_lighting(count: int, rng: np.random.Generator) -> Tensor:
    """Return float32 [2, count]: the gains and the offsets."""
    gain = rng.uniform(MIN_CONTRAST_GAIN, MAX_CONTRAST_GAIN, count)
    offset = rng.uniform(-MAX_BRIGHTNESS_OFFSET, MAX_BRIGHTNESS_OFFSET, count)
    return torch.from_numpy(np.stack([gain, offset])).float()


def _crop_images(images: Tensor, params: AugmentationParams) -> Tensor:
    stored_size = images.shape[1]
    crop_size = round(params.crop_fraction * stored_size)
    top = int(params.top * stored_size)
    left = int(params.left * stored_size)
    return images[:, top : top + crop_size, left : left + crop_size].contiguous()


def _flip_and_rotate(images: Tensor, flip: bool, quarter_turns: int) -> Tensor:
    if not flip and quarter_turns == 0:
        return images
    if not images.is_cpu:
        flipped = images.flip(2) if flip else images
        return flipped.rot90(quarter_turns, dims=(1, 2))
    outputs = torch.empty(images.shape, dtype=images.dtype)
    copy_oriented_pixels(images.numpy(), outputs.numpy(), flip, quarter_turns)
    return outputs
