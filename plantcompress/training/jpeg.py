"""JPEG compression as an augmentation: libjpeg for a CPU, and the same lossy steps as tensor operations."""

import io
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from plantcompress.images import ImageArray

MAX_JPEG_HEIGHT = 60_000  # Below the format's limit of 65,535 pixels.
MAX_QUALITY = 100
BLOCK_SIZE = 8
CHROMA_SUBSAMPLING = 2
LEVEL_SHIFT = 128
RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def compress_with_libjpeg(images: ImageArray, quality: int) -> ImageArray:
    """Encode uint8 `images` [batch, height, width, 3], stacked vertically, and decode them again."""
    chunk_size = MAX_JPEG_HEIGHT // images.shape[1]
    decoded_chunks = [
        np.asarray(_encode_image(np.concatenate(images[start : start + chunk_size]), quality))
        for start in range(0, len(images), chunk_size)
    ]
    return np.concatenate(decoded_chunks).reshape(images.shape)


def simulate_jpeg_compression(images: Tensor, qualities: Tensor) -> Tensor:
    """Subsample the chroma of float `images` [batch, size, size, 3], and quantize their DCT coefficients.

    `qualities` is int64 [batch], from 0 to `MAX_QUALITY`. No shape depends on its values.
    """
    to_ycbcr, to_rgb, dct_matrix, quantization_tables = _create_constants(images.device)
    image_size = images.shape[1]
    padding = -image_size % (CHROMA_SUBSAMPLING * BLOCK_SIZE)
    planes = ((images - LEVEL_SHIFT) @ to_ycbcr.T).permute(0, 3, 1, 2)
    planes = functional.pad(planes, (0, padding, 0, padding), mode="replicate")

    luma_tables, chroma_tables = quantization_tables[qualities].unbind(1)
    luma = _quantize_blocks(planes[:, :1], luma_tables, dct_matrix)
    chroma = functional.avg_pool2d(planes[:, 1:], CHROMA_SUBSAMPLING)
    chroma = _quantize_blocks(chroma, chroma_tables, dct_matrix)
    chroma = functional.interpolate(chroma, scale_factor=CHROMA_SUBSAMPLING, mode="bilinear")

    planes = torch.cat([luma, chroma], dim=1)[:, :, :image_size, :image_size]
    return (planes.permute(0, 2, 3, 1) @ to_rgb.T + LEVEL_SHIFT).clamp_(0, 255)


def _encode_image(pixels: ImageArray, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def _quantize_blocks(planes: Tensor, tables: Tensor, dct_matrix: Tensor) -> Tensor:
    """Round the DCT of each block of `planes` [batch, channels, size, size] by `tables` [batch, 8, 8]."""
    blocks = planes.unflatten(3, (-1, BLOCK_SIZE)).unflatten(2, (-1, BLOCK_SIZE)).transpose(3, 4)
    steps = tables[:, None, None, None]
    coefficients = (dct_matrix @ blocks @ dct_matrix.T / steps).round() * steps
    return (dct_matrix.T @ coefficients @ dct_matrix).transpose(3, 4).reshape(planes.shape)


@cache
def _create_constants(device: torch.device) -> list[Tensor]:
    """Return the color matrices, the DCT matrix and libjpeg's tables [quality, luma or chroma, 8, 8]."""
    pixel = np.zeros((1, 1, 3), np.uint8)
    tables = [
        list(_encode_image(pixel, quality).quantization.values())  # type: ignore[attr-defined]
        for quality in range(MAX_QUALITY + 1)
    ]
    positions = np.arange(BLOCK_SIZE)
    cosines = np.cos(np.pi / BLOCK_SIZE * np.outer(positions, positions + 0.5))
    arrays = [
        np.array(RGB_TO_YCBCR),
        np.linalg.inv(RGB_TO_YCBCR),
        cosines / np.linalg.norm(cosines, axis=1, keepdims=True),
        np.reshape(tables, (-1, 2, BLOCK_SIZE, BLOCK_SIZE)),
    ]
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]
