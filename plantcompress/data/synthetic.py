"""Synthetic datasets of leaves with lesions, so that a recipe can run offline and without user data.

`synthetic` has one leaf on plain soil, and classes that differ in color. `synthetic-field` adds classes that
differ only in the pattern of their lesions, faint lesions, distractors on the soil, and varied lighting.

The order of the random draws determines the images, and therefore the datasets' stored fingerprints.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from plantcompress.cache import compute_digest, get_or_build_entry, hash_file
from plantcompress.images import convert_to_image

RgbColor = tuple[int, int, int]

IMAGE_SIZE = 96
IMAGE_CENTER = IMAGE_SIZE / 2
IMAGES_PER_CLASS = 250
# A small training split keeps a run short, and a large test split resolves differences of a few points.
FIELD_IMAGES_PER_CLASS = {"train": 50, "val": 40, "test": 75}
DISTRACTOR_COUNT = 20
SEVERITY_RANGE = (0.4, 1.0)
LESION_CENTER_RADIUS_FRACTION = 0.6
LEAF_COLOR = (65, 135, 55)
VEIN_COLOR = (110, 170, 90)
SOIL_COLOR = (125, 105, 85)


class LesionStyle(NamedTuple):
    """The lesions of one class. The radius is in pixels, and both ranges exclude their upper bound."""

    color: RgbColor
    radius_range: tuple[float, float]
    count_range: tuple[int, int]
    center_color: RgbColor | None = None


LESION_STYLES = {
    "healthy": LesionStyle(color=(0, 0, 0), radius_range=(1, 2), count_range=(0, 1)),
    "rust": LesionStyle(color=(205, 115, 30), radius_range=(1.5, 3), count_range=(8, 20)),
    "blight": LesionStyle(color=(75, 50, 25), radius_range=(6, 12), count_range=(1, 4)),
    "leaf spot": LesionStyle(color=(55, 35, 30), radius_range=(1.5, 3.5), count_range=(6, 16)),
    "mildew": LesionStyle(color=(205, 215, 200), radius_range=(4, 9), count_range=(3, 8)),
    "mosaic": LesionStyle(color=(180, 195, 60), radius_range=(3, 7), count_range=(6, 14)),
}
FIELD_LESION_STYLES = LESION_STYLES | {
    "frogeye": LesionStyle(
        (55, 35, 30), radius_range=(2.5, 4), count_range=(4, 10), center_color=(160, 145, 120)
    ),
    "halo blight": LesionStyle(
        (180, 195, 60), radius_range=(3, 6), count_range=(4, 10), center_color=(75, 50, 25)
    ),
}


def get_synthetic_directory(name: str) -> Path:
    """Return the cached directory of the dataset `name`. The first call generates it."""
    write_dataset = {"synthetic": write_synthetic_dataset, "synthetic-field": write_field_dataset}[name]
    return get_or_build_entry("synthetic", compute_digest(name, hash_file(__file__)), write_dataset)


def write_synthetic_dataset(directory: Path, images_per_class: int = IMAGES_PER_CLASS) -> None:
    """Write deterministic images to `directory/CLASS/INDEX.jpg`."""
    for class_index, class_name in enumerate(LESION_STYLES):
        class_directory = directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        for image_index in range(images_per_class):
            image = draw_leaf(class_name, np.random.default_rng([class_index, image_index]))
            image.save(class_directory / f"{image_index:04}.jpg", quality=92)


def write_field_dataset(directory: Path) -> None:
    """Write deterministic images to `directory/SPLIT/CLASS/INDEX.jpg`."""
    for split_index, (split, image_count) in enumerate(FIELD_IMAGES_PER_CLASS.items()):
        for class_index, (class_name, style) in enumerate(FIELD_LESION_STYLES.items()):
            class_directory = directory / split / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            for image_index in range(image_count):
                image = draw_field_leaf(style, np.random.default_rng([split_index, class_index, image_index]))
                image.save(class_directory / f"{image_index:04}.jpg", quality=92)


def draw_field_leaf(style: LesionStyle, rng: np.random.Generator) -> Image.Image:
    """Draw a leaf with the lesions of `style` under a color cast, on soil with the lesions of any class."""
    image = _draw_soil(rng)
    draw = ImageDraw.Draw(image)
    distractor_styles = [FIELD_LESION_STYLES[name] for name in FIELD_LESION_STYLES if name != "healthy"]
    for style_index in rng.integers(len(distractor_styles), size=DISTRACTOR_COUNT):
        _draw_lesion(draw, distractor_styles[style_index], rng.uniform(0, IMAGE_SIZE, 2).tolist(), rng)

    half_length = rng.uniform(34, 45)
    half_width = rng.uniform(19, 30)
    leaf_style = _scale_severity(style, rng.uniform(*SEVERITY_RANGE))
    texture, _ = _draw_leaf_texture(leaf_style, half_length, half_width, rng)
    _paste_leaf(image, texture, _draw_leaf_mask(half_length, half_width), rng.uniform(0, 360))
    channel_gains = rng.uniform(0.6, 1.2) * rng.uniform(0.8, 1.2, 3)
    return _simulate_camera(image, channel_gains, rng)


def draw_leaf(class_name: str, rng: np.random.Generator) -> Image.Image:
    """Draw a randomly rotated leaf on soil, with the lesions of `LESION_STYLES[class_name]`."""
    return draw_annotated_leaf(class_name, rng)[0]


def draw_annotated_leaf(class_name: str, rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Return the image of `draw_leaf`, and a boolean mask (height, width) of its visible lesions."""
    half_length = rng.uniform(34, 45)
    half_width = rng.uniform(19, 30)
    mask = _draw_leaf_mask(half_length, half_width)
    texture, lesions = _draw_leaf_texture(LESION_STYLES[class_name], half_length, half_width, rng)
    image = _draw_soil(rng)
    angle_degrees = rng.uniform(0, 360)
    _paste_leaf(image, texture, mask, angle_degrees)
    brightness = rng.uniform(0.75, 1.2)
    lesion_mask = np.all([np.asarray(layer.rotate(angle_degrees)) for layer in (lesions, mask)], axis=0)
    return _simulate_camera(image, brightness, rng), lesion_mask


def _scale_severity(style: LesionStyle, severity: float) -> LesionStyle:
    """Return `style` with its lesion count and its contrast with the leaf multiplied by `severity`."""

    def fade_color(color: RgbColor) -> RgbColor:
        red, green, blue = np.rint(severity * np.array(color) + (1 - severity) * np.array(LEAF_COLOR))
        return int(red), int(green), int(blue)

    min_count, max_count = (math.ceil(severity * count) for count in style.count_range)
    return style._replace(
        color=fade_color(style.color),
        center_color=style.center_color and fade_color(style.center_color),
        count_range=(min_count, max_count),
    )


def _paste_leaf(image: Image.Image, texture: Image.Image, mask: Image.Image, angle_degrees: float) -> None:
    image.paste(texture.rotate(angle_degrees, Image.Resampling.BILINEAR), mask=mask.rotate(angle_degrees))


def _simulate_camera(image: Image.Image, gain: float | np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Blur `image`, multiply it by `gain`, which is one value or one for each channel, and add noise."""
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)))
    noise = rng.normal(0, 4, blurred.shape)
    return convert_to_image(blurred * gain + noise)


def _draw_leaf_mask(half_length: float, half_width: float) -> Image.Image:
    """Draw a horizontal leaf shape bounded by two parabolas. The arguments are in pixels."""
    outline = []
    for sign in (1, -1):
        for position in sign * np.linspace(-1, 1, 24):
            x = IMAGE_CENTER + half_length * position
            y = IMAGE_CENTER + sign * half_width * (1 - position * position)
            outline.append((x, y))
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    ImageDraw.Draw(mask).polygon(outline, fill=255)
    return mask


def _draw_leaf_texture(
    style: LesionStyle, half_length: float, half_width: float, rng: np.random.Generator
) -> tuple[Image.Image, Image.Image]:
    """Draw the color, veins and lesions of a horizontal leaf, unmasked, and the mask of the lesions."""
    lesions = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    texture = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), _jitter_color(LEAF_COLOR, 20, rng))
    draw = ImageDraw.Draw(texture)
    vein_color = _jitter_color(VEIN_COLOR, 12, rng)
    draw.line([(0, IMAGE_CENTER), (IMAGE_SIZE, IMAGE_CENTER)], vein_color)
    for x in range(12, IMAGE_SIZE, 14):
        draw.line([(x + 20, IMAGE_CENTER - 30), (x, IMAGE_CENTER), (x + 20, IMAGE_CENTER + 30)], vein_color)
    for _ in range(rng.integers(*style.count_range)):
        center = IMAGE_CENTER + rng.uniform(-0.65, 0.65, 2) * (half_length, half_width)
        radius = _draw_lesion(draw, style, center.tolist(), rng)
        ImageDraw.Draw(lesions).circle(center.tolist(), radius, fill=255)
    return texture, lesions


def _draw_lesion(
    draw: ImageDraw.ImageDraw, style: LesionStyle, center: list[float], rng: np.random.Generator
) -> float:
    """Draw one lesion at `center`, and return its radius in pixels."""
    radius = rng.uniform(*style.radius_range)
    draw.circle(center, radius, _jitter_color(style.color, 18, rng))
    if style.center_color is not None:
        center_radius = LESION_CENTER_RADIUS_FRACTION * radius
        draw.circle(center, center_radius, _jitter_color(style.center_color, 18, rng))
    return radius


def _draw_soil(rng: np.random.Generator) -> Image.Image:
    color = _jitter_color(SOIL_COLOR, 25, rng)
    noise = rng.normal(0, 14, (8, 8, 1))
    return convert_to_image(color + noise).resize((IMAGE_SIZE, IMAGE_SIZE))


def _jitter_color(color: RgbColor, max_offset: int, rng: np.random.Generator) -> tuple[int, ...]:
    """Add a uniform integer in [-max_offset, max_offset] to each channel of `color`."""
    offsets = rng.integers(-max_offset, max_offset + 1, 3)
    return tuple((color + offsets).tolist())
