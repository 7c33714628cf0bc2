"""Render the page of `explain`: images beside their heat maps, in one file that makes no network request."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from plantcompress.evaluation.explainer import Explanation
from plantcompress.reporting.templating import encode_data_uri, render_template

GENERATOR = "plantcompress explain"
HEADER_BYTES = 1024
JPEG_QUALITY = 80
# The color scale increases in lightness, so it also reads without color vision.
HEAT_LEVELS = (0, 0.35, 0.7, 1)
HEAT_COLORS = np.array([(20, 10, 60), (150, 30, 110), (245, 120, 25), (252, 250, 150)])
HEAT_OPACITY = 0.6
PALETTE_SIZE = 256


@dataclass(frozen=True)
class RegionMark:
    """A box on an image. The position and the size are fractions of the image's width and height."""

    caption: str
    left: float
    top: float
    width: float
    height: float
    class_number: int
    """Equal for the regions of one class in an image. It selects the color."""


@dataclass(frozen=True, kw_only=True)
class ImageCard:
    """One image with its heat map, as data URIs, and its captions."""

    name: str
    captions: list[str]
    image_uri: str
    heat_map_uri: str
    marks: list[RegionMark]


@dataclass(frozen=True, kw_only=True)
class Section:
    """A titled group of cards, and its subsections."""

    title: str
    description: str = ""
    cards: list[ImageCard] = field(default_factory=list)
    subsections: list[Section] = field(default_factory=list)


def create_card(name: str, captions: list[str], explanation: Explanation, classes: list[str]) -> ImageCard:
    """Encode `explanation`, whose regions index `classes`. The images keep no metadata of their file."""
    width, height = explanation.thumbnail.size
    class_indices = list(dict.fromkeys(region.class_index for region in explanation.regions))
    marks = []
    for region in explanation.regions:
        left, top, right, bottom = region.box
        class_name = classes[region.class_index]
        is_peak = region.confidence is None
        mark = RegionMark(
            caption=f"evidence for {class_name}" if is_peak else f"{class_name}, {region.confidence:.1%}",
            left=left / width,
            top=top / height,
            width=(right - left) / width,
            height=(bottom - top) / height,
            class_number=class_indices.index(region.class_index),
        )
        marks.append(mark)
    return ImageCard(
        name=name,
        captions=captions,
        image_uri=_encode_jpeg(explanation.thumbnail),
        heat_map_uri=_encode_jpeg(_overlay_heat_map(explanation)),
        marks=marks,
    )


def render_explanation_page(title: str, summary: list[str], sections: list[Section], method_name: str) -> str:
    """Return the page. `method_name` is that of the saliency method."""
    return render_template(
        "explanation.html",
        generator=GENERATOR,
        title=title,
        summary=summary,
        sections=sections,
        method_name=method_name,
        heat_colors=[f"rgb({red} {green} {blue})" for red, green, blue in HEAT_COLORS],
    )


def is_explanation_page(file: Path) -> bool:
    """Return whether `render_explanation_page` produced the content of `file`."""
    with file.open("rb") as stream:
        return f'<meta name="generator" content="{GENERATOR}">'.encode() in stream.read(HEADER_BYTES)


def _overlay_heat_map(explanation: Explanation) -> Image.Image:
    levels = np.linspace(0, 1, PALETTE_SIZE)
    channels = [np.interp(levels, HEAT_LEVELS, channel) for channel in HEAT_COLORS.T]
    colors = Image.fromarray(((PALETTE_SIZE - 1) * explanation.heat_map).astype(np.uint8))
    colors.putpalette(np.stack(channels, axis=-1).astype(np.uint8).tobytes())
    gray_image = explanation.thumbnail.convert("L").convert("RGB")
    return Image.blend(gray_image, colors.convert("RGB"), HEAT_OPACITY)


def _encode_jpeg(image: Image.Image) -> str:
    buffer = io.BytesIO()
    # Pillow would otherwise copy the comment of the original file.
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, comment=b"")
    return encode_data_uri(buffer.getvalue(), "image/jpeg")
