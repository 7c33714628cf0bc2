"""The `class_map` of an extra test set, which renames its classes to those of the training data."""

from pathlib import Path

from plantcompress.data.model_classes import match_class_spelling
from plantcompress.data.samples import Sample, rename_labels
from plantcompress.data.tables import read_csv_table
from plantcompress.errors import InputError, suggest_match


def apply_class_map(samples: list[Sample], file: Path, classes: set[str]) -> list[Sample]:
    """Rename `samples` by the CSV `file`, with the columns `label` and `maps_to`. Drop unmapped classes.

    `classes` are those of the whole dataset. A label that is no spelling variant of any of them raises
    `InputError` if some class is unmapped, because a misspelled label would drop that class.
    """
    mapping = read_csv_table(file).build_mapping(["label"], ["maps_to"])
    labels = match_class_spelling(list(mapping), sorted(classes))
    class_names = dict(zip(labels, mapping.values(), strict=True))
    unknown_labels = class_names.keys() - classes
    unmapped_classes = classes - class_names.keys()
    if unknown_labels and unmapped_classes:
        label = min(unknown_labels)
        raise InputError(
            f'{file}: the label "{label}" is not a class of the test set. Correct or remove its row. '
            f"{suggest_match(label, sorted(unmapped_classes))}"
        )
    renamed_samples = rename_labels(samples, class_names)
    if not renamed_samples:
        raise InputError(f"{file}: no class in the label column has test images.")
    return renamed_samples
