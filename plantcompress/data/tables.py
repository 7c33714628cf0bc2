"""Parse table files into rows of strings: CSV, JSON, JSON Lines, text lists and CVAT's XML."""

import csv
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from plantcompress.data.labels import MULTI_LABEL_SEPARATOR
from plantcompress.data.samples import normalize_label
from plantcompress.errors import InputError, get_first_line
from plantcompress.images import IMAGE_SUFFIXES, has_image_suffix

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".labels")
# In order of preference, for a dataset that has its labels in several formats.
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".xml", ".txt")
UNSUPPORTED_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".tfrec", ".tfrecord", ".mat")
DELIMITERS = ",;\t|"
MAX_TITLE_ROW_COUNT = 20
HEADERLESS_COLUMN_NAMES = ("path", "label")
TEXT_LIST_ROW_PATTERN = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.I)
# Label Studio stores these beside the annotations, with the same keys inside.
IGNORED_JSON_KEYS = ("predictions", "prediction", "drafts", "file_upload")


class NotALabelTableError(InputError):
    """A file does not have the structure or the columns of a table of labeled images."""


class InvalidRowError(InputError):
    """A row of a table that lists images has an invalid or ambiguous value."""


class TableRow(NamedTuple):
    """The stripped cells of a row, and its 1-based line or record number for error messages."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A parsed table file. Each row has at least `len(header)` cells."""

    file: Path
    header: list[str]
    rows: list[TableRow]

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of `names` in the header, compared by `get_column_key`, or None."""
        header_keys = [get_column_key(name) for name in self.header]
        for name in names:
            key = get_column_key(name)
            if header_keys.count(key) > 1:
                raise InputError(f'{self.file}: duplicate column "{name}". Remove one of them.')
            if key in header_keys:
                return header_keys.index(key)
        return None

    def list_values(self, column: int) -> list[str]:
        """Return the cells of the column with the index `column`."""
        return [row.cells[column] for row in self.rows]

    def get_column(self, *names: str, hint: str = "") -> int:
        """Return `find_column(*names)`, or raise an `InputError` that ends with `hint`."""
        index = self.find_column(*names)
        if index is None:
            raise InputError(f'{self.file}: no column "{names[0]}" in: {", ".join(self.header)}. {hint}')
        return index

    def build_mapping(self, key_names: Sequence[str], value_names: Sequence[str]) -> dict[str, str]:
        """Map the cells of one column to those of another, skipping the rows with an empty value.

        `key_names` and `value_names` are the accepted names of the two columns.
        """
        key_column = self.get_column(*key_names)
        value_column = self.get_column(*value_names)
        mapping: dict[str, str] = {}
        for line_number, cells in self.rows:
            key = normalize_label(cells[key_column])
            value = normalize_label(cells[value_column])
            if not value:
                continue
            if key in mapping and mapping[key] != value:
                raise InputError(
                    f'{self.file}:{line_number}: "{key}" maps to both "{mapping[key]}" and "{value}". '
                    "Remove one of the rows."
                )
            mapping[key] = value
        return mapping


def get_column_key(name: str) -> str:
    """Return `name` in lowercase, without word separators: `File Name` matches `file_name`."""
    return re.sub(r"[\s_.-]", "", normalize_label(name).lower())


def read_table(file: Path) -> Table:
    """Parse `file` in the format that its suffix denotes. The default is CSV."""
    suffix = file.suffix.lower()
    if suffix in UNSUPPORTED_TABLE_SUFFIXES:
        raise InputError(f"{file}: {suffix} files are not supported. Export the table as CSV.")
    if suffix in JSON_SUFFIXES:
        return _read_json_table(file)
    if suffix == ".xml":
        return _read_cvat_table(file)
    if suffix == ".txt":
        return _read_text_table(file)
    return read_csv_table(file)


def read_text(file: Path) -> str:
    """Return the content of a UTF-8 file, or raise `InputError`."""
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{file}: the encoding is not UTF-8. Save it as UTF-8 ("CSV UTF-8").') from None
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None


def parse_json(text: str, file: Path, first_line_number: int = 1) -> Any:
    """Parse `text`, which starts at `first_line_number` of `file`, or raise `InputError`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", None) or get_first_line(error)
        raise InputError(f"{file}:{line_number}: invalid JSON: {reason}.") from None


def read_csv_table(file: Path) -> Table:
    """Parse a UTF-8 CSV file with one of `DELIMITERS`. Without a header, its columns are path and label."""
    rows = _read_nonempty_rows(file)
    # A title, or Excel's `sep=;`, may precede the header, which is the first row with two non-empty cells.
    rows = list(itertools.dropwhile(lambda row: _count_nonempty_cells(row) < 2, rows))
    if not rows:
        raise NotALabelTableError(f"{file}: no header row with at least two column names.")
    if has_image_suffix(rows[0].cells[0]) and len(rows[0].cells) == len(HEADERLESS_COLUMN_NAMES):
        header = list(HEADERLESS_COLUMN_NAMES)
    else:
        header_index = _find_header_index(rows)
        header = rows[header_index].cells
        # Concatenated files repeat the header.
        rows = [row for row in rows[header_index + 1 :] if row.cells != header]
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{file}:{line_number}: the row has {len(cells)} cells, but the header has {len(header)}. "
                "Quote the values that contain the delimiter."
            )
        cells.extend([""] * (len(header) - len(cells)))
    return Table(file, header, rows)


def _read_nonempty_rows(file: Path) -> list[TableRow]:
    text = read_text(file)
    reader = csv.reader(io.StringIO(text), delimiter=_detect_delimiter(text), skipinitialspace=True)
    rows = []
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                rows.append(TableRow(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{file}:{reader.line_num}: invalid CSV: {error}.") from None
    return rows


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that occurs in most of the first lines; for a tie, most often in the first."""
    lines = text.split("\n", 2 * MAX_TITLE_ROW_COUNT)[: 2 * MAX_TITLE_ROW_COUNT]

    def rank_delimiter(delimiter: str) -> tuple[int, int]:
        counts = [line.count(delimiter) for line in lines if delimiter in line]
        return len(counts), sum(counts[:1])

    return max(DELIMITERS, key=rank_delimiter)


def _find_header_index(rows: list[TableRow]) -> int:
    """Return the index of the fullest row before the first row that names an image file, or else 0."""
    for index, row in enumerate(rows[:MAX_TITLE_ROW_COUNT]):
        if any(map(has_image_suffix, row.cells)):
            return max(range(index), key=lambda index: (_count_nonempty_cells(rows[index]), index), default=0)
    return 0


def _count_nonempty_cells(row: TableRow) -> int:
    return len(row.cells) - row.cells.count("")


def _read_text_table(file: Path) -> Table:
    """Parse a .txt file as a list or as CSV. Most that are neither are prose, such as a README."""
    try:
        return _read_text_list(file) or read_csv_table(file)
    except InputError as error:
        raise NotALabelTableError(str(error)) from None


def _read_text_list(file: Path) -> Table | None:
    """Parse lines of the form `PATH LABEL`. Return None if the first line has another form."""
    rows: list[TableRow] = []
    for line_number, line in enumerate(read_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        match = TEXT_LIST_ROW_PATTERN.fullmatch(line.strip())
        if not match and not rows:
            return None
        rows.append(TableRow(line_number, list(match.groups()) if match else [line.strip(), ""]))
    return Table(file, list(HEADERLESS_COLUMN_NAMES), rows)


def _read_cvat_table(file: Path) -> Table:
    """Parse the `<image name=...><tag label=...>` elements of a "CVAT for images" export."""
    try:
        root = ElementTree.fromstring(read_text(file))
    except ElementTree.ParseError as error:
        raise InputError(f"{file}: invalid XML: {error}.") from None
    records = [
        {"path": image.get("name"), "label": [tag.get("label") for tag in image.iterfind("tag")]}
        for image in root.iterfind("image")
    ]
    return _build_record_table(file, list(enumerate(records, start=1)))


def _read_json_table(file: Path) -> Table:
    """Parse JSON Lines, a list of objects, an object that holds one such list, or a path-to-label mapping."""
    text = read_text(file)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and all(line.startswith("{") and line.rstrip().endswith("}") for _, line in lines[:2]):
        return _build_record_table(file, [(number, parse_json(line, file, number)) for number, line in lines])
    document = parse_json(text, file)
    records = document if isinstance(document, list) else [document]
    if isinstance(document, dict) and document:
        nested_lists = [value for value in document.values() if _is_record_list(value)]
        if all(map(has_image_suffix, document)):
            records = [{"path": path, "label": label} for path, label in document.items()]
        elif len(nested_lists) == 1:
            records = nested_lists[0]
        elif nested_lists:
            raise NotALabelTableError(f"{file}: several lists of records, as in COCO, are not supported.")
    return _build_record_table(file, list(enumerate(records, start=1)))


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _build_record_table(file: Path, records: list[tuple[int, Any]]) -> Table:
    """Return one row for each numbered JSON object, with one column for each innermost key."""
    if not records or not all(isinstance(record, dict) for _, record in records):
        raise NotALabelTableError(f"{file}: expected one record for each image.")
    flat_records = [(number, _flatten_record(record)) for number, record in records]
    header = list(dict.fromkeys(key for _, record in flat_records for key in record))
    rows = [TableRow(number, [record.get(key, "") for key in header]) for number, record in flat_records]
    return Table(file, header, rows)


def _flatten_record(record: dict[str, Any]) -> dict[str, str]:
    """Return the scalars of `record` by innermost key. Distinct values of one key are joined."""
    values_by_key: dict[str, dict[str, None]] = defaultdict(dict)
    for key, value in _iterate_scalars(record):
        values_by_key[key][value] = None
    return {key: MULTI_LABEL_SEPARATOR.join(values) for key, values in values_by_key.items()}


def _iterate_scalars(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the innermost key and the text of each scalar in `record`, breadth first."""
    pending = list(record.items())
    for key, value in pending:
        if key in IGNORED_JSON_KEYS or value is None:
            continue
        if isinstance(value, dict):
            pending.extend(value.items())
        elif isinstance(value, list):
            pending.extend((key, item) for item in value)
        else:
            yield key, str(value).strip()
