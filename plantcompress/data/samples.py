"""The sample record that every data source yields, and the parsing of its label, split and fold."""

import re
import unicodedata
from collections.abc import Collection
from typing import Literal, NamedTuple

from plantcompress.errors import InputError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_ALIASES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Words that occur in class names too, so they denote a split only in a table's split column.
SPLIT_CELL_ALIASES: dict[str, Split] = SPLIT_ALIASES | {"dev": "val", "holdout": "test"}
# Words that say only that a directory holds data, as in `train_images` or `train/data/CLASS`.
GENERIC_WORDS = ("set", "data", "dataset", "image", "images", "img", "imgs", "photos", "split", "dir")
FOLD_PATTERN = re.compile(r"(?:fold|subset)[ _-]?(\d{1,4})(?!\d)", re.IGNORECASE)
# Soft hyphen, zero-width space, direction marks, word joiner and byte-order mark.
INVISIBLE_CHARACTERS = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


class Sample(NamedTuple):
    """A labeled image file. `split` is None unless the source defines it; a `group` is never split up."""

    path: str
    label: str
    split: Split | None = None
    group: str | None = None


def normalize_label(label: str) -> str:
    """Remove invisible characters, collapse whitespace, apply Unicode NFC and escape surrogates."""
    words = INVISIBLE_CHARACTERS.sub("", label).split()
    normalized = unicodedata.normalize("NFC", " ".join(words))
    return normalized.encode(errors="backslashreplace").decode()


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, without digits: `TrainSet2` and `trainset` give train, set."""
    separated = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    separated = re.sub(f"({'|'.join(SPLIT_ALIASES)})(?={'|'.join(GENERIC_WORDS)})", r"\1 ", separated)
    return re.findall(r"[^\W\d_]+", separated)


def parse_split_from_name(name: str) -> Split | None:
    """Return the split in a file name such as `train_subset0`, or None unless it contains exactly one."""
    splits = {SPLIT_ALIASES[word] for word in split_words(name) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def parse_fold_from_name(name: str) -> int | None:
    """Return the fold in a name such as `train_subset0` or `fold_1/train.csv`, or None."""
    match = FOLD_PATTERN.search(name)
    return int(match[1]) if match else None


def select_fold(folds: Collection[int], requested_fold: int | None, source: object) -> int:
    """Return `requested_fold` (`data.fold`), or else the lowest of `folds`, the folds of `source`."""
    if requested_fold is None:
        return min(folds)
    if requested_fold not in folds:
        choices = ", ".join(map(str, sorted(folds)))
        raise InputError(f"{source}: no fold {requested_fold}. Set data.fold to one of: {choices}.")
    return requested_fold


def rename_labels(samples: list[Sample], names: dict[str, str]) -> list[Sample]:
    """Replace each label with `names[label]`, and drop the samples whose label is not in `names`."""
    return [sample._replace(label=names[sample.label]) for sample in samples if sample.label in names]
