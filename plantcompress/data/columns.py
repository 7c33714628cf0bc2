"""Find the columns of a table that hold the path, label, split, group and fold, and parse their cells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from plantcompress.data.labels import MULTI_LABEL_SEPARATOR, get_label_key, is_missing_value
from plantcompress.data.samples import SPLIT_CELL_ALIASES, Split, normalize_label, parse_split_from_name
from plantcompress.data.tables import InvalidRowError, NotALabelTableError, Table, TableRow, get_column_key
from plantcompress.errors import suggest_match
from plantcompress.images import has_image_suffix

# The column names of each role, in order of preference. `data.columns` overrides them.
COLUMN_NAMES = {
    "path": ("path", "filename", "file", "filepath", "image", "image_path"),
    "label": (
        *("label", "class", "labels", "classes", "class_name", "label_name", "class_label"),
        *("choice", "choices", "target", "class_id", "label_id", "category_id"),
    ),
    "split": ("split",),
    "group": ("group", "group_id"),
    "fold": ("fold", "kfold", "fold_id"),
}
# These names also have other meanings, so each is accepted only on further evidence.
ID_COLUMN_NAMES = ("image_id", "image_name", "img_id", "img_name", "img", "photo", "id_code", "id", "name")
SECONDARY_LABEL_NAMES = ("category", "disease", "diagnosis", "condition", "species", "tag", "tags")
SECONDARY_SPLIT_NAMES = (
    *("set", "subset", "partition", "dataset", "data_split", "split_name", "usage", "phase", "stage"),
    *("mode", "category", "type"),
)
# A column with a few other values is a one-hot column with errors. Ignoring it would drop a class.
MIN_BINARY_FRACTION = 0.75
INSPECTED_ROW_COUNT = 50
# A list in one cell, as Python and Label Studio write it: `['rust']` or `{"choices": ["rust", "scab"]}`.
LIST_CELL_PATTERN = re.compile(r"""(?:\{"choices": ?)?\[((?:['"\d].*)?)\]\}?""")


@dataclass(frozen=True)
class AnnotationTable:
    """A table that lists images.

    Attributes:
        table: The parsed file.
        columns: The column index of `path`, and of each other role of `COLUMN_NAMES` that the table has.
        one_hot_columns: The indices of the columns that replace the label column, one for each class.
    """

    table: Table
    columns: dict[str, int]
    one_hot_columns: list[int]

    def has_labels(self) -> bool:
        """Return whether the table has a label column or one-hot columns."""
        return "label" in self.columns or bool(self.one_hot_columns)

    def has_primary_labels(self) -> bool:
        """Return whether the table has labels in a column whose name has no other meaning."""
        label_name = self.get_column_names().get("label", "")
        return self.has_labels() and get_column_key(label_name) not in SECONDARY_LABEL_NAMES

    def check_has_labels(self) -> None:
        """Raise `NotALabelTableError` unless `has_labels()`."""
        if not self.has_labels():
            raise _create_missing_column_error(self.table, "label")

    def get_column_names(self) -> dict[str, str]:
        """Return the header of each role's column."""
        names = {role: self.table.header[index] for role, index in self.columns.items()}
        if self.one_hot_columns:
            names["label"] = f"{len(self.one_hot_columns)} one-hot columns"
        return {role: names[role] for role in COLUMN_NAMES if role in names}

    def get_cell(self, row: TableRow, role: str) -> str:
        """Return the cell of `role` in `row`, or "" if the table has no such column."""
        return row.cells[self.columns[role]] if role in self.columns else ""

    def parse_label(self, row: TableRow) -> str:
        """Return the label of `row`, or "". Several labels are joined by `MULTI_LABEL_SEPARATOR`."""
        cell = self.get_cell(row, "label")
        list_match = LIST_CELL_PATTERN.fullmatch(cell)
        if self.one_hot_columns:
            labels = [self.table.header[index] for index in self.one_hot_columns if self._is_set(row, index)]
        elif list_match:
            labels = [item.strip(""" '\"""") for item in re.split(r"""(?<=['"\d]),""", list_match[1])]
        else:
            labels = [cell]
        return normalize_label(MULTI_LABEL_SEPARATOR.join(labels))

    def parse_split(self, row: TableRow) -> Split | None:
        """Return the split of `row`, or None if it specifies none."""
        cell = self.get_cell(row, "split")
        if not cell:
            return None
        split = _parse_split_cell(cell)
        if split is None:
            hint = suggest_match(cell, SPLIT_CELL_ALIASES)
            raise InvalidRowError(f'{self.table.file}:{row.line_number}: unknown split "{cell}". {hint}')
        return split

    def parse_group(self, row: TableRow) -> str | None:
        """Return the group of `row`, or None if it has none."""
        cell = self.get_cell(row, "group")
        return None if is_missing_value(cell) else cell

    def _is_set(self, row: TableRow, column: int) -> bool:
        value = _parse_binary_cell(row.cells[column])
        if value is None:
            raise InvalidRowError(
                f'{self.table.file}:{row.line_number}: the one-hot column "{self.table.header[column]}" has '
                f'the value "{row.cells[column]}". Set it to 0 or 1, or set data.columns: {{label: NAME}}.'
            )
        return value


def detect_columns(table: Table, column_names: Mapping[str, str]) -> AnnotationTable:
    """Assign a role to the columns of `table`. `column_names` is the value of `data.columns`.

    Raises:
        NotALabelTableError: The table has no path column, or lacks one of `column_names`.
    """
    columns: dict[str, int] = {}
    for role, name in column_names.items():
        index = table.find_column(name)
        if index is None:
            raise _create_missing_column_error(table, role, name)
        columns[role] = index

    def assign_role(role: str, index: int | None) -> None:
        if index is not None and index not in columns.values():
            columns.setdefault(role, index)

    for role, names in COLUMN_NAMES.items():
        if role not in columns:
            assign_role(role, table.find_column(*names))
    if "path" not in columns:
        assign_role("path", _find_path_column(table))
    if "path" not in columns:
        raise _create_missing_column_error(table, "path")
    if "split" not in columns:
        assign_role("split", _find_split_column(table))

    if "label" in columns:
        one_hot_columns = _find_enclosing_one_hot_columns(table, columns) if "label" in column_names else []
    else:
        one_hot_columns = _find_binary_columns(table, excluded_columns=set(columns.values()))
    if one_hot_columns:
        columns.pop("label", None)
    elif "label" not in columns:
        candidates = {table.find_column(name) for name in SECONDARY_LABEL_NAMES} - {None, *columns.values()}
        if len(candidates) == 1:
            assign_role("label", candidates.pop())
    return AnnotationTable(table, columns, one_hot_columns)


def _create_missing_column_error(table: Table, role: str, name: str | None = None) -> NotALabelTableError:
    return NotALabelTableError(
        f'{table.file}: no column "{name or role}" in: {", ".join(table.header)}. '
        f"Specify the column with data.columns: {{{role}: COLUMN_NAME}}."
    )


def _find_path_column(table: Table) -> int | None:
    """Return the only column that holds image file names, or else a column of image IDs."""
    rows = table.rows[:INSPECTED_ROW_COUNT]
    candidates = [
        index for index in range(len(table.header)) if any(has_image_suffix(row.cells[index]) for row in rows)
    ]
    return candidates[0] if len(candidates) == 1 else table.find_column(*ID_COLUMN_NAMES)


def _parse_split_cell(cell: str) -> Split | None:
    return SPLIT_CELL_ALIASES.get(cell.lower()) or parse_split_from_name(cell)


def _find_split_column(table: Table) -> int | None:
    """Return the first column of `SECONDARY_SPLIT_NAMES` in which at least half of the values are splits."""
    for name in SECONDARY_SPLIT_NAMES:
        index = table.find_column(name)
        values = set() if index is None else set(table.list_values(index)) - {""}
        if values and 2 * sum(_parse_split_cell(value) is not None for value in values) >= len(values):
            return index
    return None


@lru_cache(maxsize=64)
def _parse_binary_cell(cell: str) -> bool | None:
    """Return the truth value of a one-hot cell, False for a missing value, and None for any other."""
    if is_missing_value(cell):
        return False
    key = get_label_key(cell)
    try:
        return {0.0: False, 1.0: True}.get(float(key))
    except ValueError:
        return {"false": False, "no": False, "true": True, "yes": True}.get(key)


def _find_binary_columns(table: Table, excluded_columns: set[int]) -> list[int]:
    """Return the named columns that hold mostly zeros and ones, if there are at least two."""
    binary_columns = []
    for index, name in enumerate(table.header):
        cells = [cell for cell in table.list_values(index) if cell][:INSPECTED_ROW_COUNT]
        binary_count = sum(_parse_binary_cell(cell) is not None for cell in cells)
        if (
            name
            and cells
            and index not in excluded_columns
            and binary_count >= MIN_BINARY_FRACTION * len(cells)
        ):
            binary_columns.append(index)
    return binary_columns if len(binary_columns) > 1 else []


def _find_enclosing_one_hot_columns(table: Table, columns: dict[str, int]) -> list[int]:
    """Return the one-hot encoding of three or more classes that the label column is part of, if any."""
    binary_columns = _find_binary_columns(table, excluded_columns=set(columns.values()) - {columns["label"]})
    if len(binary_columns) < 3 or columns["label"] not in binary_columns:
        return []
    for row in table.rows:
        values = [_parse_binary_cell(row.cells[index]) for index in binary_columns]
        if None in values or values.count(True) != 1:
            return []
    return binary_columns
