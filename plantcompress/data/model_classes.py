"""The class names of a model that another tool trained, and their match with a dataset's."""

from pathlib import Path

from plantcompress.data.labels import get_label_key
from plantcompress.data.samples import normalize_label
from plantcompress.errors import InputError


def read_class_file(file: Path) -> list[str]:
    """Return the non-empty lines of `file`: one class name each, in output order."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{file}: not a UTF-8 text file with one class name per line.") from None
    return [line for line in lines if normalize_label(line)]


def match_class_spelling(names: list[str], data_classes: list[str]) -> list[str]:
    """Return `names`, with the dataset's spelling for each that is a variant of one of `data_classes`."""
    known_classes = set(data_classes)
    classes_by_key = {get_label_key(name): name for name in data_classes}
    return [
        name if name in known_classes else classes_by_key.get(get_label_key(name), name)
        for name in map(normalize_label, names)
    ]
