"""Measure duplicate detection on a dataset: the copies it finds, and its recall of generated copies.

Usage: python benchmarks/duplicates.py DATA [--sheet FILE.png]

The sheet shows the accepted pairs side by side, for a visual check of precision.
"""

import argparse
import io
import time

import numpy as np
from PIL import Image

from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.duplicates import compute_signature, find_near_duplicate_pairs, match_signatures
from plantcompress.data.image_index import ImageIndex
from plantcompress.images import decode_image
from plantcompress.recipe.schema import DataSpec

IMAGE_SIZE = 32
SAMPLE_COUNT = 300
TILE_SIZE = 96
PAIRS_PER_ROW = 8
# The size in pixels (None keeps it) and the JPEG quality of each kind of copy.
COPY_KINDS = {"JPEG 75": (None, 75), "JPEG 40": (None, 40), "64 px": (64, 80), "512 px": (512, 85)}


def create_copy(image: Image.Image, size: int | None, quality: int, transposition: int) -> Image.Image:
    """Return `image` transposed, resized to `size` pixels and encoded as JPEG."""
    image = image.transpose(Image.Transpose(transposition))
    stream = io.BytesIO()
    (image.resize((size, size)) if size else image).save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def print_copy_recall(image_index: ImageIndex) -> None:
    """Print the fraction of flipped or rotated copies that match their original, among all images."""
    indices = np.random.default_rng(0).permutation(image_index.get_readable_indices())[:SAMPLE_COUNT]
    images = [decode_image(image_index.paths[index], 512) for index in indices]
    for name, (size, quality) in COPY_KINDS.items():
        copies = [
            create_copy(image, size, quality, number % len(Image.Transpose))
            for number, image in enumerate(images)
        ]
        signatures = np.stack([compute_signature(copy) for copy in copies])
        matches = match_signatures(signatures, image_index.signatures.array)
        print(f"  recall, {name}: {(indices[matches[:, 0]] == matches[:, 1]).sum() / len(indices):.1%}")


def write_sheet(image_index: ImageIndex, file: str) -> None:
    """Write every accepted pair of files with different content."""
    pairs = image_index.near_duplicate_pairs
    pairs = pairs[image_index.digests[pairs[:, 0]] != image_index.digests[pairs[:, 1]]]
    sheet = Image.new("RGB", (2 * PAIRS_PER_ROW * TILE_SIZE, (len(pairs) // PAIRS_PER_ROW + 1) * TILE_SIZE))
    for number, index in enumerate(pairs.ravel()):
        row, column = divmod(number, 2 * PAIRS_PER_ROW)
        tile = decode_image(image_index.paths[index], TILE_SIZE).resize((TILE_SIZE - 2, TILE_SIZE - 2))
        sheet.paste(tile, (column * TILE_SIZE, row * TILE_SIZE))
    sheet.save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--sheet")
    arguments = parser.parse_args()
    dataset = open_dataset(DataSpec(path=arguments.data), IMAGE_SIZE)
    image_index = dataset.image_index
    start_seconds = time.process_time()
    pair_count = len(find_near_duplicate_pairs(image_index.signatures.array))
    print(
        f"{len(image_index.paths):,} images: {pair_count} pairs in {time.process_time() - start_seconds:.1f} "
        f"CPU seconds; {dataset.excluded_duplicate_count} images excluded"
    )
    print_copy_recall(image_index)
    if arguments.sheet:
        write_sheet(image_index, arguments.sheet)


if __name__ == "__main__":
    main()
