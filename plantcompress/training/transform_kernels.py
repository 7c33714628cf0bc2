"""Apply a separate crop, orientation, JPEG compression and lighting to each image of a batch.

There are two implementations of one function. That for a CPU skips the work that an image does not need.
That for an accelerator runs the same operations, on the same shapes, whatever the parameters are.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plantcompress.images import ImageArray
from plantcompress.training.jpeg import compress_with_libjpeg, simulate_jpeg_compression

QUARTER_TURN_COUNT = 4


class ImageTransforms(NamedTuple):
    """The transform of each image, as float32 tensors of one shape, in the order of application.

    `crop_fraction`, `top` and `left` are fractions of the stored image size. `flip` is 0 or 1.
    A `jpeg_quality` of 0 means no compression. Lighting is `gain * pixel + offset`.
    """

    crop_fraction: Tensor
    top: Tensor
    left: Tensor
    flip: Tensor
    quarter_turns: Tensor
    jpeg_quality: Tensor
    gain: Tensor
    offset: Tensor


def transform_on_cpu(images: Tensor, transforms: ImageTransforms, image_size: int) -> Tensor:
    """Map uint8 [batch, stored size, stored size, 3] to float32 [batch, image_size, image_size, 3]."""
    boxes = _compute_crop_boxes(transforms, stored_size=images.shape[1])
    tops, lefts, crop_sizes = (values.long().tolist() for values in boxes)
    flips = transforms.flip.bool().tolist()
    quarter_turns = transforms.quarter_turns.long().tolist()
    stored_images = images.numpy()
    outputs = np.empty((len(images), image_size, image_size, 3), np.uint8)
    for crop_size in sorted(set(crop_sizes)):
        indices = [index for index, size in enumerate(crop_sizes) if size == crop_size]
        crops = [
            stored_images[index, tops[index] :, lefts[index] :][:crop_size, :crop_size] for index in indices
        ]
        resized_crops = resize_images(torch.from_numpy(np.stack(crops)), image_size).numpy()
        for index, crop in zip(indices, resized_crops, strict=True):
            copy_oriented_pixels(crop, outputs[index], flips[index], quarter_turns[index])

    qualities = transforms.jpeg_quality.long().numpy()
    for quality in np.unique(qualities[qualities > 0]).tolist():
        is_selected = qualities == quality
        outputs[is_selected] = compress_with_libjpeg(outputs[is_selected], quality)
    return adjust_lighting(torch.from_numpy(outputs).float(), transforms.gain, transforms.offset)


def transform_on_accelerator(images: Tensor, transforms: ImageTransforms, image_size: int) -> Tensor:
    """Compute `transform_on_cpu`, up to rounding, with no transfer from or to the host."""
    stored_size = images.shape[1]
    tops, lefts, crop_sizes = _compute_crop_boxes(transforms, stored_size)
    # `grid_sample` has no antialiasing, which progressive resizing needs. Two matrix products do.
    row_weights = _compute_resampling_weights(tops, crop_sizes, stored_size, image_size)
    column_weights = _compute_resampling_weights(lefts, crop_sizes, stored_size, image_size)
    planes = row_weights[:, None] @ images.permute(0, 3, 1, 2).float() @ column_weights[:, None].mT

    orientations = (QUARTER_TURN_COUNT * transforms.flip + transforms.quarter_turns).long()
    pixel_indices = _list_oriented_pixels(image_size, images.device)[orientations]
    pixels = planes.flatten(2).mT.take_along_dim(pixel_indices.view(len(images), -1, 1), dim=1)
    outputs = pixels.unflatten(1, (image_size, image_size))

    compressed = simulate_jpeg_compression(outputs, transforms.jpeg_quality.long())
    outputs = torch.where(transforms.jpeg_quality.view(-1, 1, 1, 1) > 0, compressed, outputs)
    return adjust_lighting(outputs.contiguous(), transforms.gain, transforms.offset)


def resize_images(images: Tensor, image_size: int) -> Tensor:
    """Resize uint8 [batch, height, width, 3] to a square, bilinearly and with antialiasing."""
    if images.shape[1:3] == (image_size, image_size):
        return images
    if not images.is_cpu:  # Only the CPU kernel interpolates uint8.
        images = images.float()
    channels_first = functional.interpolate(
        images.permute(0, 3, 1, 2), size=(image_size, image_size), mode="bilinear", antialias=True
    )
    resized = channels_first.permute(0, 2, 3, 1)
    return resized if resized.is_cpu else resized.round_().byte()


def adjust_lighting(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """Apply `gain` and `offset`, each [batch], in place to float `images` [batch, height, width, 3]."""
    return images.mul_(gain.view(-1, 1, 1, 1)).add_(offset.view(-1, 1, 1, 1)).clamp_(0, 255)


def copy_oriented_pixels(source: ImageArray, destination: ImageArray, flip: bool, quarter_turns: int) -> None:
    """Write `source` [..., size, size, 3] to `destination`, flipped horizontally and then rotated."""
    # The views of `np.rot90`, whose argument checks take as long as copying a small image.
    row_step = -1 if quarter_turns in (2, 3) else 1
    column_step = -1 if flip != (quarter_turns in (1, 2)) else 1
    oriented = source[..., ::row_step, ::column_step, :]
    if quarter_turns % 2 == 1:
        oriented = oriented.swapaxes(-3, -2)
    # The innermost loop is then over a row instead of three channels, which is several times faster.
    for channel in range(3):
        destination[..., channel] = oriented[..., channel]


@cache
def _list_oriented_pixels(image_size: int, device: torch.device) -> Tensor:
    """Return the source index of each pixel, int64 [orientation, image_size, image_size]."""
    indices = torch.arange(image_size**2, device=device).view(image_size, image_size)
    return torch.stack(
        [
            flipped_indices.rot90(quarter_turns)
            for flipped_indices in (indices, indices.flip(1))
            for quarter_turns in range(QUARTER_TURN_COUNT)
        ]
    )


def _compute_crop_boxes(transforms: ImageTransforms, stored_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top, the left and the size of each crop in whole pixels."""
    tops = (transforms.top * stored_size).floor()
    lefts = (transforms.left * stored_size).floor()
    return tops, lefts, (transforms.crop_fraction * stored_size).round()


def _compute_resampling_weights(starts: Tensor, sizes: Tensor, stored_size: int, image_size: int) -> Tensor:
    """Return the filter of `resize_images` for one axis of each crop, [batch, image_size, stored_size]."""
    sizes = sizes.view(-1, 1, 1)
    scales = sizes / image_size
    input_centers = torch.arange(stored_size, device=starts.device) + 0.5 - starts.view(-1, 1, 1)
    output_centers = (torch.arange(image_size, device=starts.device)[:, None] + 0.5) * scales
    weights = (1 - (input_centers - output_centers).abs() / scales.clamp(min=1)).relu()
    weights = weights * ((input_centers > 0) & (input_centers < sizes))
    return weights / weights.sum(2, keepdim=True)
