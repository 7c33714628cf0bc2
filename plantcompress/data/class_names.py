"""Map labels to class names, from `data.class_names` or from a file beside the label tables."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plantcompress.data.labels import get_label_key
from plantcompress.data.samples import normalize_label
from plantcompress.data.tables import parse_json, read_csv_table, read_text
from plantcompress.errors import InputError

CLASS_ID_COLUMN_NAMES = ("label", "class", "id", "species_id", "class_id", "label_id", "class_index")
CLASS_NAME_COLUMN_NAMES = ("name", "class_name", "species", "full_species", "label_name")
# The keys under which configuration files nest a class map.
NESTED_MAP_KEYS = ("id2label", "label2id", "class_to_idx", "names", "classes", "labels")


def resolve_class_names(class_names: dict[str, str] | list[str] | str) -> dict[str, str]:
    """Convert `data.class_names` (a mapping, a list or a file path) to a mapping from label to name."""
    if isinstance(class_names, str):
        return read_class_names(Path(class_names))
    pairs = class_names.items() if isinstance(class_names, dict) else enumerate(class_names)
    return {normalize_label(str(label)): normalize_label(name) for label, name in pairs}


def read_class_names(file: Path) -> dict[str, str]:
    """Read a mapping from label to name from a JSON file, a text file with one name per line, or a CSV."""
    if file.suffix.lower() == ".json":
        return _read_json_class_names(file)
    if file.suffix.lower() == ".txt":
        return resolve_class_names([line for line in read_text(file).splitlines() if line.strip()])
    return read_csv_table(file).build_mapping(CLASS_ID_COLUMN_NAMES, CLASS_NAME_COLUMN_NAMES)


def match_class_names(labels: set[str], class_names: dict[str, str]) -> dict[str, str]:
    """Return the name of each of `labels` that has one, under its own or a variant spelling."""
    names_by_key = {get_label_key(label): name for label, name in class_names.items()}
    names = {label: class_names.get(label) or names_by_key.get(get_label_key(label)) for label in labels}
    return {label: name for label, name in names.items() if name}


def find_class_names_file(files: Iterable[Path], labels: set[str]) -> Path | None:
    """Return the one of `files` that names `labels`: `labels.csv`, or a JSON map of integer labels."""
    are_integers = all(get_label_key(label).isdecimal() for label in labels)
    files_by_names: dict[frozenset[tuple[str, str]], Path] = {}
    for file in files:
        if file.name.lower() == "labels.csv" or (are_integers and file.suffix.lower() == ".json"):
            with suppress(InputError):
                names = match_class_names(labels, read_class_names(file))
                # An incomplete labels.csv is returned, so that the label it lacks is reported.
                if len(names) == len(labels) or (names and file.name.lower() == "labels.csv"):
                    files_by_names.setdefault(frozenset(names.items()), file)
    candidates = list(files_by_names.values())
    if len(candidates) > 1:
        raise InputError(
            f"{candidates[0]} and {candidates[1]} name the classes differently. "
            "Set data.class_names to one of them."
        )
    return candidates[0] if candidates else None


def _read_json_class_names(file: Path) -> dict[str, str]:
    """Read a list of names, a mapping from label to name, or a mapping from name to integer label."""
    document = parse_json(read_text(file), file)
    if isinstance(document, dict):
        nested_maps = (document.get(key) for key in NESTED_MAP_KEYS)
        document = next((value for value in nested_maps if isinstance(value, dict | list)), document)
    if isinstance(document, list):
        document = dict(enumerate(document))
    if isinstance(document, dict) and document:
        if all(isinstance(name, str) for name in document.values()):
            return resolve_class_names(document)
        labels = list(document.values())
        if all(isinstance(label, int) for label in labels) and len(set(labels)) == len(labels):
            return resolve_class_names({str(label): str(name) for name, label in document.items()})
    raise InputError(f'{file}: expected class names such as {{"0": "healthy"}} or ["healthy"].')
