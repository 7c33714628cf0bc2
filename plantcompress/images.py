"""Image discovery, decoding and resizing, shared by training and prediction."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageFilter, UnidentifiedImageError
from pillow_heif import register_heif_opener

from plantcompress.errors import get_first_line

register_heif_opener()

ImageArray = NDArray[np.uint8]
"""RGB pixels, shaped [height, width, 3] or [batch, height, width, 3]."""

MAX_PIXEL_COUNT = 120_000_000
# The limit of the formats that 200-megapixel phone cameras write. MPO is a JPEG with embedded previews.
MAX_CAMERA_PIXEL_COUNT = 256_000_000
CAMERA_FORMATS = ("JPEG", "HEIF")
# Above this pixel count, a JPEG is downscaled during decoding (Pillow's draft mode).
DRAFT_THRESHOLD_PIXELS = 1_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF", "PPM")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".ppm", ".pgm"),
)
IGNORED_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
NOT_AN_IMAGE = "not a supported image type"

EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Floating-point images up to this value have a white level of 1: reflectance and HDR data overshoot it.
MAX_UNIT_RANGE_VALUE = 4
FLOAT_PEAK_QUANTILE = 0.999
TIFF_UNSIGNED_INTEGER_FORMAT = (1,)
ICC_COLOR_SPACE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
NCLX_DISPLAY_P3_PRIMARIES = 12
LINEAR_DISPLAY_P3_TO_SRGB = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0982))
COLOR_TABLE_SIZE = 52

# An image above MAX_PIXEL_COUNT can take over 1 GB to decode, so threads decode them one at a time.
_large_image_lock = threading.Lock()
_pixel_limit_lock = threading.Lock()


class ImageDecodeError(Exception):
    """A file cannot be decoded completely. The message gives the reason, without the path."""


@dataclass(frozen=True)
class DirectoryScan:
    """The files below a directory, except hidden files and operating-system metadata.

    Attributes:
        image_paths: The image files, depth first and sorted by name.
        skipped: By path, the reason for skipping each other file, or a whole subdirectory.
    """

    image_paths: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory name is hidden or denotes operating-system metadata."""
    return name.startswith(".") or name in IGNORED_NAMES


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with one of `IMAGE_SUFFIXES`, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def scan_directory(
    directory: Path | str, get_skip_reason: Callable[[set[str]], str | None] | None = None
) -> DirectoryScan:
    """List the files below `directory`. Follow symlinks, except those in a cycle.

    `get_skip_reason` receives the entry names of each subdirectory, and returns a reason to skip it or None.
    """
    scan = DirectoryScan()

    def visit_directory(path: str, ancestors: frozenset[str]) -> None:
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            return
        try:
            with os.scandir(path) as scanner:
                entries = {entry.name: entry for entry in scanner if not is_ignored_name(entry.name)}
        except OSError as error:
            scan.skipped[path] = f"unreadable directory ({error.strerror})"
            return
        skip_reason = get_skip_reason(set(entries)) if get_skip_reason and ancestors else None
        if skip_reason:
            scan.skipped[path] = skip_reason
            return
        for _, entry in sorted(entries.items()):
            if _is_directory(entry):
                visit_directory(entry.path, ancestors | {real_path})
            elif _is_image_file(entry):
                scan.image_paths.append(entry.path)
            else:
                scan.skipped[entry.path] = NOT_AN_IMAGE

    visit_directory(str(directory), ancestors=frozenset())
    return scan


def find_images(directory: Path | str) -> Iterator[str]:
    """Yield the image paths of `scan_directory(directory)`."""
    return iter(scan_directory(directory).image_paths)


def open_image(path: Path | str) -> ImageFile.ImageFile:
    """Read the header of `path`. Unlike `Image.open`, accept 200-megapixel JPEG and HEIF images."""
    try:
        return Image.open(path, formats=IMAGE_FORMATS)
    except Image.DecompressionBombError as error:
        # The limit is a global of the host program, so it is lifted only while this header is parsed.
        with _pixel_limit_lock:
            previous_limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = MAX_CAMERA_PIXEL_COUNT
            try:
                return Image.open(path, formats=CAMERA_FORMATS)
            except UnidentifiedImageError:
                raise error from None
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit


def decode_image(path: Path | str, image_size: int) -> Image.Image:
    """Decode `path` to 8-bit sRGB and apply its EXIF orientation, or raise `ImageDecodeError`.

    `image_size` is the largest side, in pixels, that the result will be resized to. A large JPEG is decoded
    at a reduced resolution of at least twice that size.
    """
    try:
        with open_image(path) as image:
            pixel_count = image.width * image.height
            limit = MAX_CAMERA_PIXEL_COUNT if image.format in (*CAMERA_FORMATS, "MPO") else MAX_PIXEL_COUNT
            if pixel_count > limit:
                raise ImageDecodeError(f"pixel count {pixel_count:,} exceeds the limit {limit:,}")
            if pixel_count > DRAFT_THRESHOLD_PIXELS:
                image.draft("RGB", (2 * image_size, 2 * image_size))
            with _large_image_lock if pixel_count > MAX_PIXEL_COUNT else nullcontext():
                decoded = _load_8_bit_image(image, path)
                if decoded.width * decoded.height > MAX_PIXEL_COUNT:
                    decoded = decoded.reduce(4)
            transposition = _read_transposition(image)
            decoded = _convert_to_srgb(decoded, image.info)
            return decoded if transposition is None else decoded.transpose(transposition)
    except UnidentifiedImageError:
        raise ImageDecodeError("empty file or unsupported image format") from None
    except Image.DecompressionBombError:
        raise ImageDecodeError(f"pixel count exceeds the limit {MAX_PIXEL_COUNT:,}") from None
    except ImageDecodeError, MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many exception types on malformed files
        raise ImageDecodeError(getattr(error, "strerror", None) or get_first_line(error)) from None


def convert_to_image(values: np.ndarray) -> Image.Image:
    """Return the image of `values` (height, width, 3), clipped to [0, 255] and truncated to integers."""
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def resize_image(image: Image.Image, image_size: int) -> ImageArray:
    """Resize `image` bilinearly to [image_size, image_size, 3], ignoring its aspect ratio."""
    return np.asarray(image.resize((image_size, image_size), Image.Resampling.BILINEAR))


def read_image(path: Path | str, image_size: int) -> ImageArray:
    """Decode `path` and resize it to [image_size, image_size, 3]."""
    return resize_image(decode_image(path, image_size), image_size)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop, or a symlink into an unreadable directory
        return False


def _is_image_file(entry: os.DirEntry[str]) -> bool:
    """Identify an image by its suffix, or by its header if it has none.

    Other suffixes are not probed, because camera raw files have a TIFF header.
    """
    if has_image_suffix(entry.name):
        # A broken symlink is reported when it is decoded.
        return entry.is_symlink() or entry.is_file()
    with suppress(Exception):
        if "." not in entry.name and entry.is_file():
            open_image(entry.path).close()
            return True
    return False


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition of the EXIF orientation tag, or None if the tag is absent or malformed."""
    # `ImageOps.exif_transpose` also serializes all other tags, which fails if any has a wrong type.
    with suppress(Exception):
        return EXIF_TRANSPOSITIONS.get(int(image.getexif()[ExifTags.Base.Orientation]))
    return None


def _load_8_bit_image(image: ImageFile.ImageFile, path: Path | str) -> Image.Image:
    """Load the pixels of `image`, which was opened from `path`, and scale deeper samples to 8 bits."""
    is_16_bit_rgb = image.mode == "RGB" and any(";16" in str(tile.args) for tile in image.tile)
    image.load()
    if image.mode == "F":
        return Image.fromarray(_scale_floats(np.asarray(image)))
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I"):
        values = np.asarray(image)
        sample_format = tags.get(ExifTags.Base.SampleFormat, TIFF_UNSIGNED_INTEGER_FORMAT)
        if sample_format == TIFF_UNSIGNED_INTEGER_FORMAT:
            values = values.astype(np.uint32)  # Pillow stores uint32 samples as int32
        return Image.fromarray(_scale_integers(values.clip(min=0)))
    if is_16_bit_rgb and image.format in ("TIFF", "PNG"):
        values = np.asarray(image).astype(np.uint16) << 8 | _read_low_bytes(path)
        return Image.fromarray(_scale_integers(values))
    return image


def _read_low_bytes(path: Path | str) -> ImageArray:
    """Return the low byte of each sample of a 16-bit RGB file, as [height, width, 3].

    Pillow keeps only the high byte, so the file is decoded again with the opposite byte order.
    """

    def swap_byte_order(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")

    with open_image(path) as image:
        for index, tile in enumerate(image.tile):
            arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            raw_mode = swap_byte_order(str(arguments[0]))
            swapped = (raw_mode, *arguments[1:]) if isinstance(tile.args, tuple) else raw_mode
            image.tile[index] = tile._replace(args=swapped)
        return np.asarray(image)


def _infer_bit_depth(peak: float) -> int:
    """Return the smallest usual bit depth that holds the value `peak`."""
    bit_count = int(peak).bit_length()
    return next((depth for depth in SENSOR_BIT_DEPTHS if depth >= bit_count), bit_count)


def _scale_integers(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale non-negative samples to 8 bits. Files rarely declare how many bits the sensor filled."""
    bit_depth = _infer_bit_depth(values.max())
    # Multiples of 257 are 8-bit samples that were expanded to the full 16-bit range.
    if bit_depth < 16 and not (values % 257).any():
        bit_depth = 16
    return (values >> (bit_depth - 8)).astype(np.uint8)


def _scale_floats(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Scale floating-point samples to 8 bits. NaN becomes black, and outliers are clipped."""
    finite_values = values[np.isfinite(values)]
    peak = float(np.quantile(finite_values, FLOAT_PEAK_QUANTILE, method="lower")) if finite_values.size else 0
    # The factor tolerates the overshoot of resampling filters.
    white_level = 1.0 if peak <= MAX_UNIT_RANGE_VALUE else 2.0 ** _infer_bit_depth(peak / 1.1) - 1
    scaled = np.nan_to_num(values).clip(0, white_level) * (255 / white_level)
    return np.asarray(scaled.round(), np.uint8)


def _convert_to_srgb(image: Image.Image, metadata: dict[Any, Any]) -> Image.Image:
    """Convert an 8-bit `image` of any mode to sRGB, from the color profile in its file's `metadata`."""
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    icc_profile = metadata.get("icc_profile")
    transform = _build_icc_transform(icc_profile) if isinstance(icc_profile, bytes) else None
    if transform is not None and _can_apply_transform(transform, image):
        image = transform.apply(image.convert(transform.input_mode))
    elif metadata.get("nclx_profile", {}).get("color_primaries") == NCLX_DISPLAY_P3_PRIMARIES:
        image = image.convert("RGB").filter(_build_display_p3_table())
    if alpha is not None:
        # Transparent pixels have arbitrary RGB values. Composite them over white, as image viewers do.
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _can_apply_transform(transform: ImageCms.ImageCmsTransform, image: Image.Image) -> bool:
    """Return False for a stale profile, which an editor kept when it changed the color space."""
    if transform.input_mode == "RGB":
        return image.mode in ("RGB", "RGBA", "P")
    return transform.input_mode == image.mode


@lru_cache(maxsize=32)
def _build_icc_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is sRGB or malformed."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = ICC_COLOR_SPACE_MODES[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None
    if mode != "RGB":
        return transform
    # Variants of the sRGB profile differ by rounding. Skipping them keeps the pixels exact.
    colors = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T
    converted = np.asarray(transform.apply(Image.fromarray(colors.astype(np.uint8))))
    return transform if np.abs(converted - colors).max() > 2 else None


@cache
def _build_display_p3_table() -> ImageFilter.Color3DLUT:
    """Return the lookup table from Display P3 to sRGB, for HEIF files that declare it without ICC data."""
    levels = np.linspace(0, 1, COLOR_TABLE_SIZE)
    levels = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    linear = (np.stack([red, green, blue], axis=-1) @ np.transpose(LINEAR_DISPLAY_P3_TO_SRGB)).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(COLOR_TABLE_SIZE, encoded.astype(np.float32))
