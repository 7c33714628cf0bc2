"""Image decoding and discovery."""

import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from helpers import create_test_image
from PIL import ExifTags, Image, ImageCms, ImageOps

from plantcompress import images
from plantcompress.images import ImageDecodeError, find_images, read_image, scan_directory

IMAGE_SIZE = 48
MAX_MEAN_ABSOLUTE_ERROR = 7
EXIF_ROTATE_90_CLOCKWISE = 6

RGB_IMAGE = create_test_image(0, 96)
GRAY_IMAGE = RGB_IMAGE.convert("L")
GRAY_16_BIT_IMAGE = Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257)
GRAY_FLOAT_IMAGE = Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.float32) / 255)
TRANSPARENT_IMAGE = Image.new("RGBA", (9, 9), (255, 0, 0, 0))


def compute_mean_absolute_error(file, expected_image):
    resized = expected_image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return np.abs(read_image(file, IMAGE_SIZE) - np.asarray(resized, float)).mean()


@pytest.mark.parametrize(
    ("image", "image_format", "expected_image"),
    [
        pytest.param(RGB_IMAGE, "PNG", RGB_IMAGE, id="png"),
        pytest.param(RGB_IMAGE, "WEBP", RGB_IMAGE, id="webp"),
        pytest.param(RGB_IMAGE, "TIFF", RGB_IMAGE, id="tiff"),
        pytest.param(RGB_IMAGE, "HEIF", RGB_IMAGE, id="heif"),
        pytest.param(RGB_IMAGE.convert("CMYK"), "JPEG", RGB_IMAGE, id="cmyk"),
        pytest.param(RGB_IMAGE.convert("RGBA"), "PNG", RGB_IMAGE, id="rgba"),
        pytest.param(RGB_IMAGE.quantize(), "PNG", RGB_IMAGE, id="palette"),
        pytest.param(GRAY_IMAGE, "JPEG", GRAY_IMAGE, id="grayscale"),
        pytest.param(GRAY_16_BIT_IMAGE, "PNG", GRAY_IMAGE, id="16-bit-png"),
        pytest.param(GRAY_16_BIT_IMAGE, "TIFF", GRAY_IMAGE, id="16-bit-tiff"),
        pytest.param(GRAY_FLOAT_IMAGE, "TIFF", GRAY_IMAGE, id="float-tiff"),
        pytest.param(TRANSPARENT_IMAGE, "PNG", Image.new("RGB", (9, 9), "white"), id="transparent"),
        pytest.param(RGB_IMAGE.resize((4000, 3000)), "JPEG", RGB_IMAGE, id="draft-mode"),
    ],
)
def test_format_and_mode_decode_to_rgb_regardless_of_suffix(tmp_path, image, image_format, expected_image):
    file = tmp_path / "лист 葉 1.JPG"
    image.save(file, image_format)
    assert compute_mean_absolute_error(file, expected_image) < MAX_MEAN_ABSOLUTE_ERROR


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "TIFF", "WEBP", "PNG"])
def test_exif_orientation_is_applied(tmp_path, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
    file = tmp_path / "a.jpg"
    RGB_IMAGE.transpose(Image.Transpose.ROTATE_90).save(file, image_format, exif=exif.tobytes())
    assert compute_mean_absolute_error(file, RGB_IMAGE) < MAX_MEAN_ABSOLUTE_ERROR


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_empty_or_truncated_file_raises_decode_error(tmp_path, image_format, kept_fraction):
    file = tmp_path / "a.jpg"
    RGB_IMAGE.save(file, image_format)
    content = file.read_bytes()
    file.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ImageDecodeError):
        read_image(file, IMAGE_SIZE)


def test_pixel_count_above_limit_raises_decode_error(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXEL_COUNT", 9000)
    file = tmp_path / "a.png"
    RGB_IMAGE.save(file)
    with pytest.raises(ImageDecodeError, match="9,000"):
        read_image(file, IMAGE_SIZE)


def test_find_images_skips_metadata_files_and_symlink_cycles(tmp_path):
    for name in ("a/1.jpg", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", "a/.ipynb_checkpoints/1.jpg"):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (tmp_path / "a/parent").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [str(tmp_path / "a/1.jpg")]


def test_scan_counts_other_files_and_identifies_images_without_a_suffix(tmp_path):
    RGB_IMAGE.save(tmp_path / "IMG_1", "JPEG")
    RGB_IMAGE.save(tmp_path / "IMG_1.dng", "TIFF")
    (tmp_path / "LICENSE").write_text("text")
    scan = scan_directory(tmp_path)
    assert scan.image_paths == [str(tmp_path / "IMG_1")]
    assert list(scan.skipped) == [str(tmp_path / "IMG_1.dng"), str(tmp_path / "LICENSE")]


def test_only_camera_formats_may_exceed_pillows_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(images, "MAX_PIXEL_COUNT", 2000)
    for name in ("a.jpg", "a.heic", "a.png"):
        RGB_IMAGE.resize((400, 400)).save(tmp_path / name)
    assert compute_mean_absolute_error(tmp_path / "a.jpg", RGB_IMAGE) < MAX_MEAN_ABSOLUTE_ERROR
    assert compute_mean_absolute_error(tmp_path / "a.heic", RGB_IMAGE) < MAX_MEAN_ABSOLUTE_ERROR
    with pytest.raises(ImageDecodeError):
        read_image(tmp_path / "a.png", IMAGE_SIZE)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_orientation_is_applied_beside_a_mistyped_exif_tag(tmp_path):
    orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, EXIF_ROTATE_90_CLOCKWISE)
    text_resolution_entry = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution_entry + bytes(4)
    file = tmp_path / "a.jpg"
    RGB_IMAGE.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif, dpi=(72, 72))
    assert compute_mean_absolute_error(file, RGB_IMAGE) < MAX_MEAN_ABSOLUTE_ERROR


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillows(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = tmp_path / "a.png"
    RGB_IMAGE.save(file, exif=exif)
    with Image.open(file) as image:
        assert compute_mean_absolute_error(file, ImageOps.exif_transpose(image)) == 0


@pytest.mark.parametrize(
    ("dtype", "white_level", "outlier"),
    [
        (np.uint16, 4095, 0),
        (np.uint16, 255, 0),
        (np.int32, 4095, -9999),
        (np.int32, 2**31 - 1, 0),
        (np.float32, 1, 1.01),
        (np.float32, 1, 1e6),
        (np.float32, 1, np.nan),
        (np.float32, 255, np.inf),
        (np.float32, 65535, 0),
    ],
)
def test_deep_tiff_is_scaled_to_its_white_level(tmp_path, dtype, white_level, outlier):
    values = (np.asarray(GRAY_IMAGE) / 255 * white_level).astype(dtype)
    values[0, 0] = outlier
    file = tmp_path / "a.tif"
    Image.fromarray(values).save(file)
    assert compute_mean_absolute_error(file, GRAY_IMAGE) < 1


def write_16_bit_rgb_tiff(file, values, is_compressed):
    """Write `values` [height, width, 3] as one strip. Pillow cannot write this mode."""
    pixels = values.astype("<u2").tobytes()
    strip = zlib.compress(pixels) if is_compressed else pixels
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(strip))
    file.write_bytes(header + strip + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_16_bit_rgb_tiff_is_scaled_to_its_bit_depth(tmp_path, bit_depth, is_compressed):
    file = tmp_path / "a.tif"
    write_16_bit_rgb_tiff(file, np.asarray(RGB_IMAGE).astype(np.uint16) << (bit_depth - 8), is_compressed)
    assert compute_mean_absolute_error(file, RGB_IMAGE) == 0


def create_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_display_p3_profile():
    """Return the sRGB profile with the primaries of Display P3, adapted to D50."""
    profile = bytearray(create_srgb_profile())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for signature, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(signature) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(
    ("name", "mode", "save_options"),
    [
        ("a.jpg", "RGB", {"icc_profile": create_display_p3_profile()}),
        ("a.png", "RGBA", {"icc_profile": create_display_p3_profile()}),
        ("a.heic", "RGB", {"icc_profile": create_display_p3_profile()}),
        ("a.heic", "RGB", {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}),
    ],
    ids=["jpeg", "png-alpha", "heif-icc", "heif-nclx"],
)
def test_display_p3_is_converted_to_srgb(tmp_path, name, mode, save_options):
    display_p3_color = (100, 160, 60)
    expected_color = (79, 162, 39)
    Image.new(mode, (64, 64), display_p3_color).save(tmp_path / name, quality=95, **save_options)
    assert np.abs(read_image(tmp_path / name, IMAGE_SIZE).astype(int) - expected_color).max() <= 3


@pytest.mark.parametrize("icc_profile", [create_srgb_profile(), b"malformed"], ids=["srgb", "malformed"])
def test_srgb_or_malformed_profile_leaves_pixels_unchanged(tmp_path, icc_profile):
    RGB_IMAGE.save(tmp_path / "a.png", icc_profile=icc_profile)
    assert compute_mean_absolute_error(tmp_path / "a.png", RGB_IMAGE) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", images.IMAGE_FORMATS)
def test_mutated_file_decodes_or_raises_decode_error(tmp_path, monkeypatch, image_format):
    monkeypatch.setattr(images, "MAX_PIXEL_COUNT", 100_000)
    monkeypatch.setattr(images, "MAX_CAMERA_PIXEL_COUNT", 100_000)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
    exif[ExifTags.Base.XResolution] = 72
    file = tmp_path / "a.jpg"
    image = create_test_image(0, 16)
    image.save(file, image_format, exif=exif.tobytes(), icc_profile=create_display_p3_profile())
    original = np.frombuffer(file.read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    for _ in range(100):
        content = original.copy()
        content[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        file.write_bytes(content.tobytes())
        with suppress(ImageDecodeError):
            assert read_image(file, IMAGE_SIZE).shape == (IMAGE_SIZE, IMAGE_SIZE, 3)
