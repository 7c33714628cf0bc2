"""Generated images that belong to no class, for outlier exposure (Hendrycks et al. 2019).

Procedural images are flat colors, noise, text, drawings and patterns. Distorted images are training images
to which no class applies any longer, so that the decision boundary lies close to the training distribution.
"""

import string
from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plantcompress.images import ImageArray, convert_to_image, resize_image

# Procedural images are drawn at this size, in pixels, whatever the model's input size.
CANVAS_SIZE = 128
TEXT_CHARACTERS = list(string.ascii_letters + string.digits + " " * 12)

Color = tuple[int, ...]


def generate_procedural_images(count: int, image_size: int) -> ImageArray:
    """Return `count` deterministic images without a plant, of shape (count, image_size, image_size, 3)."""
    rng = np.random.default_rng(0)
    generators = islice(cycle(PROCEDURAL_GENERATORS), count)
    return np.stack([resize_image(draw_image(rng), image_size) for draw_image in generators])


def generate_distorted_images(train_images: ImageArray, count: int) -> ImageArray:
    """Return `count` deterministic distortions of `train_images` (N, size, size, 3), at the same size."""
    rng = np.random.default_rng(0)
    image_size = train_images.shape[1]
    distortions = islice(cycle(DISTORTIONS), count)
    return np.stack([resize_image(distort(train_images, rng), image_size) for distort in distortions])


def _sample_color(rng: np.random.Generator) -> Color:
    """Sample a gray, a corner of the RGB cube or, most often, any color."""
    kind = rng.integers(5)
    if kind == 0:
        return (int(rng.integers(256)),) * 3
    if kind == 1:
        return tuple((255 * rng.integers(2, size=3)).tolist())
    return tuple(rng.integers(256, size=3).tolist())


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def _create_page(rng: np.random.Generator) -> tuple[Image.Image, Color]:
    """Return a blank canvas and a foreground color: black on white half the time."""
    if rng.integers(2):
        return Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), "white"), (0, 0, 0)
    return _draw_flat_color(rng), _sample_color(rng)


def _draw_flat_color(rng: np.random.Generator) -> Image.Image:
    return Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), _sample_color(rng))


def _draw_noise(rng: np.random.Generator) -> Image.Image:
    """Draw gray or colored noise of a random grain, from a smooth gradient to single pixels."""
    grid_size = min(CANVAS_SIZE, _sample_log_uniform(2, 3 * CANVAS_SIZE, rng))
    channel_count = rng.choice([1, 3, 3])
    noise = rng.random((grid_size, grid_size, channel_count), np.float32) - 0.5
    mean_color = _sample_color(rng) if rng.integers(3) else (128, 128, 128)
    image = convert_to_image(mean_color + noise * rng.uniform(20, 280))
    resampling = Image.Resampling.BICUBIC if rng.integers(4) else Image.Resampling.NEAREST
    return image.resize((CANVAS_SIZE, CANVAS_SIZE), resampling)


def _draw_text(rng: np.random.Generator) -> Image.Image:
    """Render one line of random characters, and repeat it at random offsets."""
    image, color = _create_page(rng)
    font_size = _sample_log_uniform(5, 36, rng)
    text = "".join(rng.choice(TEXT_CHARACTERS, 3 * CANVAS_SIZE // font_size))
    line = Image.new("L", (2 * CANVAS_SIZE, 2 * font_size))
    ImageDraw.Draw(line).text((0, 0), text, 255, ImageFont.load_default(font_size))
    for y in range(0, CANVAS_SIZE, round(font_size * rng.uniform(1.1, 2.5))):
        image.paste(color, (-int(rng.integers(CANVAS_SIZE // 2)), y), line)
    return image


def _draw_shapes(rng: np.random.Generator) -> Image.Image:
    """Draw lines, polygons and ellipses, filled or outlined."""
    image, color = _create_page(rng)
    draw = ImageDraw.Draw(image)
    is_monochrome = rng.integers(3) == 0
    for _ in range(_sample_log_uniform(1, 30, rng)):
        points = rng.integers(CANVAS_SIZE, size=(4, 2))
        box = np.sort(points[:2], axis=0).ravel().tolist()
        outline = color if is_monochrome else _sample_color(rng)
        fill = None if is_monochrome or rng.integers(2) else outline
        width = int(rng.integers(1, 4))
        kind = rng.integers(4)
        if kind == 0:
            draw.line(points.ravel().tolist(), outline, width)
        elif kind == 1:
            draw.polygon(points.ravel().tolist(), fill, outline)
        elif kind == 2:
            draw.ellipse(box, fill, outline, width)
        else:
            draw.rectangle(box, fill, outline, width)
    return image


def _draw_pattern(rng: np.random.Generator) -> Image.Image:
    """Draw stripes or a checkerboard in two colors."""
    image, color = _create_page(rng)
    rows, columns = np.indices((CANVAS_SIZE, CANVAS_SIZE), np.uint8) // _sample_log_uniform(1, 64, rng)
    cell_indices = (rows, columns, rows + columns)[rng.integers(3)]
    image.paste(color, mask=Image.fromarray(cell_indices % 2 == 1))
    return image


def _sample_image(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    return Image.fromarray(images[rng.integers(len(images))])


def _permute_channels(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    pixels = images[rng.integers(len(images))]
    channel_order = ([0, 2, 1], [1, 2, 0], [2, 0, 1], [2, 1, 0])[rng.integers(4)]
    return Image.fromarray(pixels[..., channel_order])


def _create_collage(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    """Cover the canvas with elliptical cutouts of several images at several scales (a dead leaves model)."""
    size = images.shape[1]
    collage = _sample_image(images, rng).crop((size // 3, size // 3, 2 * size // 3, 2 * size // 3))
    collage = collage.resize((size, size), Image.Resampling.BILINEAR)
    for _ in range(_sample_log_uniform(3, 20, rng)):
        width, height = np.maximum(2, size * rng.uniform(0.15, 0.7, 2)).astype(int).tolist()
        margin = size * rng.uniform(0.15, 0.35)
        cutout = _sample_image(images, rng).resize(
            (width, height), Image.Resampling.BILINEAR, (margin, margin, size - margin, size - margin)
        )
        mask = Image.new("L", cutout.size)
        ImageDraw.Draw(mask).ellipse((0, 0, width, height), 255)
        x, y = rng.integers(size, size=2).tolist()
        collage.paste(cutout, (x - width // 2, y - height // 2), mask)
    return collage


def _magnify_patch(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    size = images.shape[1]
    patch_size = size * rng.uniform(0.1, 0.3)
    x, y = rng.uniform(0, size - patch_size, 2).tolist()
    box = (x, y, x + patch_size, y + patch_size)
    return _sample_image(images, rng).resize((size, size), Image.Resampling.BICUBIC, box)


def _magnify_pixel(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    """Return a flat color of a leaf or of its background, which is harder to reject than a random one."""
    x, y = rng.integers(images.shape[1], size=2).tolist()
    return _sample_image(images, rng).crop((x, y, x + 1, y + 1))


def _paste_on_canvas(images: ImageArray, rng: np.random.Generator) -> Image.Image:
    """Paste an elliptical cutout of an image on a flat color or on noise."""
    canvas = _draw_flat_color(rng) if rng.integers(2) else _draw_noise(rng)
    mask = Image.new("L", canvas.size)
    corners = CANVAS_SIZE * np.concatenate([rng.uniform(0.1, 0.4, 2), rng.uniform(0.6, 0.9, 2)])
    ImageDraw.Draw(mask).ellipse(corners.tolist(), 255)
    canvas.paste(_sample_image(images, rng).resize(canvas.size, Image.Resampling.BILINEAR), mask=mask)
    return canvas


PROCEDURAL_GENERATORS: tuple[Callable[[np.random.Generator], Image.Image], ...] = (
    _draw_flat_color,
    _draw_noise,
    _draw_text,
    _draw_shapes,
    _draw_noise,
    _draw_pattern,
    _draw_shapes,
)
DISTORTIONS: tuple[Callable[[ImageArray, np.random.Generator], Image.Image], ...] = (
    _create_collage,
    _permute_channels,
    _magnify_patch,
    _magnify_pixel,
    _paste_on_canvas,
)
