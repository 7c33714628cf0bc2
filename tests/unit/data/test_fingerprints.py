"""Pin the split assignment and the fingerprints, which baselines and `model.json` files store.

If an expected value here changes, stored baselines no longer match their datasets. The images are
uncompressed PPM files of SHAKE-128 output, so their bytes depend on no codec and no random number generator.
"""

import hashlib
from pathlib import Path

import pytest

from plantcompress.data.dataset_loading import open_dataset
from plantcompress.recipe.schema import DataSpec

IMAGE_SIZE = 16


def write_ppm(file, content_key, header_comment=""):
    """Write a noise image. `header_comment` changes the file's digest but not its pixels."""
    header = f"P6\n#{header_comment}\n{IMAGE_SIZE} {IMAGE_SIZE}\n255\n"
    pixels = hashlib.shake_128(content_key.encode()).digest(IMAGE_SIZE * IMAGE_SIZE * 3)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(header.encode() + pixels)


def write_class(directory, prefix, count):
    for index in range(count):
        name = f"{prefix}{index}"
        write_ppm(directory / f"{name}.ppm", content_key=name)


def write_class_directories(root):
    """No predefined splits; an exact duplicate, a near-duplicate, and a class of the minimum size."""
    write_class(root / "apple", "a", 14)
    write_class(root / "blé", "b", 14)
    write_class(root / "corn", "c", 3)
    write_ppm(root / "apple/exact.ppm", content_key="a0")
    write_ppm(root / "blé/near.ppm", content_key="b1", header_comment="copy")
    return root


def write_split_directories(root):
    """A predefined test split, and a training image that duplicates a test image."""
    write_class(root / "train/apple", "a", 14)
    write_class(root / "train/blé", "b", 14)
    write_class(root / "test/apple", "x", 2)
    write_class(root / "test/blé", "y", 2)
    write_ppm(root / "train/apple/leaked.ppm", content_key="y0")
    return root


def write_grouped_csv(root):
    """A CSV file in which the first 18 of 24 images are in groups of three."""
    write_class(root, "g", 24)
    lines = ["path,label,group"]
    for index in range(24):
        label = "ab"[index % 2]
        group = f"leaf {index // 3}" if index < 18 else ""
        lines.append(f"g{index}.ppm,{label},{group}")
    csv_file = root / "samples.csv"
    csv_file.write_text("\n".join(lines))
    return csv_file


CASES = [
    pytest.param(
        write_class_directories,
        0,
        {
            "train": "a7 a2 a4 a1 a0 exact a11 a10 a6 b0 b13 b2 b1 near b5 b11 b8 c2",
            "val": "a12 a9 a5 a8 b4 c0",
            "test": "a13 a3 b6 b3 b12 b10 b9 b7 c1",
            "fingerprint": "4139972156ff6c6343023a42649ab378",
            "test_fingerprint": "f88c585308f5733b4529cae6d7dfeeb0",
        },
        id="class-directories",
    ),
    pytest.param(
        write_class_directories,
        7,
        {
            "train": "a7 a2 a9 a4 a5 a8 a0 exact a11 a6 b0 b6 b4 b3 b2 b1 b10 near b5 b11 b7 b8 c1",
            "val": "a12 b9 c2",
            "test": "a13 a1 a10 a3 b13 b12 c0",
            "fingerprint": "8b09d0822938b2b7046d42d052a33ba1",
            "test_fingerprint": "76de6445a6b9421c2f1c4b88a951d0e6",
        },
        id="split-seed",
    ),
    pytest.param(
        write_split_directories,
        0,
        {
            "train": "a7 a12 a2 a9 a4 a5 a8 a1 a0 a11 a10 a6 b0 b13 b4 b3 b2 b1 b10 b5 b11 b7 b8",
            "val": "a13 a3 b6 b12 b9",
            "test": "x1 x0 y0 y1",
            "fingerprint": "e783148baf8f370edea3c42bb958459a",
            "test_fingerprint": "aa20c72749de161b3d6b13f035785fd2",
        },
        id="predefined-test-split",
    ),
    pytest.param(
        write_grouped_csv,
        0,
        {
            "train": "g8 g14 g4 g0 g22 g6 g2 g12 g20 g16 g15 g7 g5 g3 g17 g23 g1 g21 g13",
            "val": "g10 g9 g11",
            "test": "g18 g19",
            "fingerprint": "d05c6e14335a2d2cae7438355c5d366d",
            "test_fingerprint": "2a940e040fd5a88e068b90d3021dd28b",
        },
        id="groups",
    ),
]


@pytest.mark.parametrize(("write_dataset", "split_seed", "expected"), CASES)
def test_splits_and_fingerprints_match_released_values(tmp_path, write_dataset, split_seed, expected):
    path = write_dataset(tmp_path)
    dataset = open_dataset(DataSpec(path=str(path), split_seed=split_seed), IMAGE_SIZE)
    summary = dataset.summarize()
    actual = {"fingerprint": summary.fingerprint, "test_fingerprint": summary.test_fingerprint}
    for split, indices in dataset.split_indices.items():
        actual[split] = " ".join(Path(dataset.image_index.paths[index]).stem for index in indices)
    assert actual == expected
