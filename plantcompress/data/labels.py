"""Detect labels that are not classes: spelling variants, missing-value markers and label combinations."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import PurePosixPath

# Separates the values of a JSON list, or of several one-hot columns, in a label.
MULTI_LABEL_SEPARATOR = "|"
# Compared with `get_label_key`. "none" and "unknown" are absent because they are common class names.
MISSING_LABEL_KEYS = frozenset(
    {"", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-", "--", "no label", "unlabeled", "unlabelled"}
    | {"#ref!", "#value!", "#name?", "#div/0!", "#null!", "#num!"}
)
# R's marker is case-sensitive: "Na" is sodium.
R_MISSING_VALUE = "NA"
INTEGER_PATTERN = re.compile(r"(-?)0*(\d+)(?:[.,]0+)?")


@lru_cache(maxsize=4096)
def get_label_key(label: str) -> str:
    """Return a key that is equal for spelling variants: case, separators, final period, integer format."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(filter(str.isprintable, folded)).strip().removesuffix(".")
    integer_match = INTEGER_PATTERN.fullmatch(visible)
    if integer_match:
        return integer_match[1] + integer_match[2]
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", visible)


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker."""
    return cell == R_MISSING_VALUE or get_label_key(cell.removeprefix("_")) in MISSING_LABEL_KEYS


def find_missing_value_labels(labels: Collection[str]) -> set[str]:
    """Return those of `labels` that mark an image as unlabeled, such as `#N/A` or `apple/no_label`."""
    markers = {
        label for label in labels if is_missing_value(label) or is_missing_value(PurePosixPath(label).name)
    }
    # Beside "+", "-" is the negative class.
    return markers - {"-"} if "+" in labels else markers


def find_spelling_variants(label_counts: Mapping[str, int], declared_labels: set[str]) -> dict[str, str]:
    """Map each spelling variant to the declared spelling of its label, or else to the most frequent one.

    `declared_labels` are those that the recipe names. They are never merged into another label.
    """
    spellings_by_key = defaultdict(list)
    for label in sorted(label_counts):
        spellings_by_key[get_label_key(label)].append(label)
    variants = {}
    for spellings in spellings_by_key.values():
        candidates = [label for label in spellings if label in declared_labels] or spellings
        canonical_label = max(candidates, key=lambda label: (label_counts[label], -len(label), label))
        for label in spellings:
            if label != canonical_label and label not in declared_labels:
                variants[label] = canonical_label
    return variants


def find_multi_labels(labels: Collection[str]) -> list[str]:
    """Return those of `labels` that list several classes.

    Spaces, commas and plus signs also occur in class names, so they separate classes only if each part is
    a label of its own, or a part of another such list.
    """
    label_keys = {get_label_key(label) for label in labels}
    comma_parts = {label: _split_label(label, "[,;]") for label in labels}
    part_counts = Counter(part for parts in comma_parts.values() for part in parts)

    def is_multi_label(label: str) -> bool:
        if len(_split_label(label, re.escape(MULTI_LABEL_SEPARATOR))) > 1:
            return True
        parts = comma_parts[label]
        if len(parts) > 1 and parts & label_keys and all(part_counts[part] > 1 for part in parts):
            return True
        word_sets = (_split_label(label, separator) for separator in (r"[+&]", r"[\s,;]"))
        return any(len(words) > 1 and words <= label_keys for words in word_sets)

    return sorted(label for label in labels if is_multi_label(label))


def _split_label(label: str, separator_pattern: str) -> set[str]:
    return {get_label_key(part) for part in re.split(separator_pattern, label)} - {""}
