"""Which pairs of images the duplicate detector accepts."""

import io

import numpy as np
import pytest
from helpers import create_test_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from plantcompress.data.duplicates import compute_signature, find_near_duplicate_pairs, match_signatures
from plantcompress.data.synthetic import draw_leaf


def compute_signatures(images):
    return np.stack([compute_signature(image) for image in images])


def encode_jpeg(image, quality):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=quality)
    return Image.open(stream)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    transposition=st.sampled_from([None, *Image.Transpose]),
    size=st.tuples(st.integers(64, 200), st.integers(64, 200)),
    quality=st.integers(70, 95),
)
def test_copy_matches_only_its_original(seed, transposition, size, quality):
    rng = np.random.default_rng(seed)
    originals = [draw_leaf("rust", rng) for _ in range(3)]
    copy = originals[1] if transposition is None else originals[1].transpose(transposition)
    copy = encode_jpeg(copy.resize(size), quality)
    assert match_signatures(compute_signatures([copy]), compute_signatures(originals)).tolist() == [[0, 1]]


@pytest.mark.parametrize("background", [create_test_image(0, 128), Image.new("RGB", (128, 128), "white")])
def test_different_leaves_on_one_background_are_not_duplicates(background):
    rng = np.random.default_rng(0)
    images = []
    for _ in range(100):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        draw.ellipse((36, 44, 92, 84), (60, 130, 50))
        for center in rng.uniform((46, 52), (82, 76), (5, 2)):
            draw.circle(center.tolist(), 3, (200, 110, 30))
        images.append(encode_jpeg(image, 90))
    images.append(encode_jpeg(images[7].transpose(Image.Transpose.ROTATE_90), 80))
    assert find_near_duplicate_pairs(compute_signatures(images)).tolist() == [[7, 100]]


def test_signature_matches_stored_values():
    """Model directories store signatures, so a change here stops their records from matching."""
    image = Image.new("RGB", (32, 32), (200, 100, 50))
    image.paste((0, 0, 0), (0, 16, 32, 32))
    expected = [124] * 128 + [0] * 128 + [86, 182] * 32 + [128, 128] * 32
    assert compute_signature(image).tolist() == expected
