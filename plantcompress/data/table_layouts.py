"""Table layouts: find the tables of a directory, choose among them, and list the samples of their rows."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from plantcompress.data.columns import AnnotationTable, detect_columns
from plantcompress.data.directories import scan_data_directory
from plantcompress.data.image_lookup import ImageLookup
from plantcompress.data.labels import get_label_key
from plantcompress.data.listing import DatasetListing
from plantcompress.data.samples import (
    SPLITS,
    Sample,
    Split,
    parse_fold_from_name,
    parse_split_from_name,
    select_fold,
)
from plantcompress.data.tables import TABLE_SUFFIXES, NotALabelTableError, read_table
from plantcompress.errors import InputError
from plantcompress.images import DirectoryScan
from plantcompress.recipe.schema import DataSpec

# Directories that hold tables beside, not above, the images.
TABLE_DIRECTORY_NAMES = ("labels", "annotations", "splits", "meta", "metadata", "csv", "lists", "folds")
# A directory with more files of one type has one annotation file for each image.
MAX_TABLES_PER_DIRECTORY = 100


@dataclass(frozen=True, kw_only=True)
class ListedTable:
    """The rows of one table as samples, in which an empty label means that the row has none.

    `split` is the one that the file's name or directory denotes, and `fold` the one of its name or rows.
    """

    file: Path
    annotations: AnnotationTable
    samples: list[Sample]
    split: Split | None
    fold: int | None


@dataclass(frozen=True)
class TableSearch:
    """The tables of a directory that list existing images, and the error of each other candidate file."""

    tables: list[ListedTable] = field(default_factory=list)
    errors: dict[Path, InputError] = field(default_factory=dict)


def list_table_file(file: Path, spec: DataSpec) -> DatasetListing:
    """List the table that `data.path` names."""
    directory = get_table_base(file)
    lookup = _create_lookup(spec, directory, lambda: scan_data_directory(directory).image_paths)
    annotations = _read_annotations(file, spec)
    annotations.check_has_labels()
    table = _list_rows(annotations, None, lookup, spec)
    return combine_tables([table], directory)


def search_tables(directory: Path, root: Path, scan: DirectoryScan, spec: DataSpec) -> TableSearch:
    """Read the tables of the selected fold among the files of `scan`.

    `directory` is `data.path`, and `root` the directory below its wrappers.
    """
    files = list_table_candidates(scan.skipped)
    folds = {file: parse_fold_from_name(str(file.relative_to(directory))) for file in files}
    available_folds = {fold for fold in folds.values() if fold is not None}
    used_fold = select_fold(available_folds, spec.fold, directory) if available_folds else None
    lookup = _create_lookup(spec, directory, lambda: scan.image_paths)
    search = TableSearch()
    for file in files:
        if folds[file] not in (None, used_fold):
            continue
        split = _parse_table_split(file, root)
        try:
            annotations = _read_annotations(file, spec)
            # Without labels, a table is of use only as a manifest.
            if annotations.columns.keys().isdisjoint({"split", "group"}):
                annotations.check_has_labels()
            table = _list_rows(annotations, split, lookup, spec)
        except InputError as error:
            search.errors[file] = error
        else:
            search.tables.append(table if folds[file] is None else replace(table, fold=used_fold))
    return search


def list_table_candidates(paths: Iterable[str]) -> list[Path]:
    """Return those of `paths` that may be tables of labels. A sample submission has placeholder labels."""
    paths_by_type = defaultdict(list)
    for path in paths:
        directory, _, name = path.rpartition(os.sep)
        suffix = name[name.rfind(".") :].lower()
        if suffix in TABLE_SUFFIXES and "submission" not in name.lower():
            paths_by_type[directory, suffix].append(path)
    groups = [group for group in paths_by_type.values() if len(group) <= MAX_TABLES_PER_DIRECTORY]
    return [Path(path) for group in groups for path in group]


def select_label_tables(search: TableSearch, root: Path) -> list[ListedTable]:
    """Return the tables that define the samples: those of the splits, or else those of the whole dataset."""
    tables_by_split: dict[Split | None, list[ListedTable]] = defaultdict(list)
    for table in search.tables:
        if table.annotations.has_labels():
            tables_by_split[table.split].append(table)
    selected = [table for split in SPLITS for table in _select_preferred(tables_by_split[split])]
    if not tables_by_split["train"]:
        listed_paths = {sample.path for table in selected for sample in table.samples}
        for table in _select_preferred(tables_by_split[None]):
            samples = [sample for sample in table.samples if sample.path not in listed_paths]
            selected.append(replace(table, samples=samples))
    if selected:
        _check_unused_tables(search, selected, root)
    return selected


def combine_tables(tables: list[ListedTable], root: Path) -> DatasetListing:
    """Return the listing of the samples of `tables`."""
    samples = [sample for table in tables for sample in table.samples]
    if samples and not any(sample.label for sample in samples):
        line_number = tables[0].annotations.table.rows[0].line_number
        raise InputError(f"{tables[0].file}:{line_number}: the label cell is empty, as in all other rows.")
    layout = "a table for each split" if any(table.split for table in tables) else "table"
    return describe_tables(DatasetListing(samples=samples, root=root, layout=layout), tables)


def describe_tables(listing: DatasetListing, tables: list[ListedTable]) -> DatasetListing:
    """Return `listing` with the file names, columns and fold of `tables`."""
    columns: dict[str, str] = {}
    for table in tables:
        for role, name in table.annotations.get_column_names().items():
            columns.setdefault(role, name)
    return replace(
        listing,
        tables=[table.file.relative_to(listing.root).as_posix() for table in tables],
        columns=columns,
        fold=next((table.fold for table in tables if table.fold is not None), listing.fold),
    )


def _create_lookup(spec: DataSpec, directory: Path, list_image_paths: Callable[[], list[str]]) -> ImageLookup:
    """Return the lookup of `data.root` if it is set, or else that of `directory`."""
    if not spec.root:
        return ImageLookup(directory, list_image_paths)
    root = Path(spec.root).absolute()
    return ImageLookup(root, lambda: scan_data_directory(root).image_paths, is_declared_root=True)


def _read_annotations(file: Path, spec: DataSpec) -> AnnotationTable:
    return detect_columns(read_table(file), {str(role): name for role, name in spec.columns.items()})


def get_table_base(file: Path) -> Path:
    """Return the directory whose images the table `file` describes."""
    return file.parent.parent if file.parent.name.lower() in TABLE_DIRECTORY_NAMES else file.parent


def _parse_table_split(file: Path, root: Path) -> Split | None:
    """Return the split in the name of `file`, or else in the nearest of its directories below `root`."""
    directory_names = file.parent.relative_to(root).parts if file.is_relative_to(root) else ()
    return next(filter(None, map(parse_split_from_name, (file.stem, *reversed(directory_names)))), None)


def _list_rows(
    annotations: AnnotationTable, default_split: Split | None, lookup: ImageLookup, spec: DataSpec
) -> ListedTable:
    """Convert the rows of a table to samples. `default_split` is the split of rows that specify none."""
    file = annotations.table.file
    samples = []
    for row in annotations.table.rows:
        path = annotations.get_cell(row, "path")
        if not path:
            raise InputError(f"{file}:{row.line_number}: the path cell is empty. Set it or delete the row.")
        split = annotations.parse_split(row) or default_split
        samples.append(Sample(path, annotations.parse_label(row), split, annotations.parse_group(row)))
    if not samples:
        raise NotALabelTableError(f"{file}: the table has no rows.")
    samples, fold = _apply_fold_column(annotations, samples, spec.fold)
    if fold is None:
        used_columns = {role: index for role, index in annotations.columns.items() if role != "fold"}
        annotations = replace(annotations, columns=used_columns)
    samples = lookup.resolve_paths(samples, _list_image_roots(file, default_split, spec), file)
    return ListedTable(file=file, annotations=annotations, samples=samples, split=default_split, fold=fold)


def _list_image_roots(file: Path, split: Split | None, spec: DataSpec) -> list[Path]:
    """Return the directories that the paths in the table `file` conventionally start from."""
    if spec.root:
        return [Path(spec.root)]
    base = get_table_base(file)
    split_directories = [
        path for path in sorted(base.glob("*/")) if split and parse_split_from_name(path.name) == split
    ]
    # Several directories of one split are left to `ImageLookup`, which refuses ambiguous names.
    roots = split_directories if len(split_directories) == 1 else []
    return [*roots, file.parent, file.parent / "images", file.parent.parent / "images"]


def _apply_fold_column(
    annotations: AnnotationTable, samples: list[Sample], requested_fold: int | None
) -> tuple[list[Sample], int | None]:
    """Return the samples of a fold, and that fold; or `samples` and None if no fold applies.

    A table either repeats each image for every fold, or assigns each image to one fold. In the second case,
    `requested_fold` (`data.fold`) is held out: as val if the table defines splits, or else as test.
    """
    if "fold" not in annotations.columns:
        return samples, None
    keys = [get_label_key(cell) for cell in annotations.table.list_values(annotations.columns["fold"])]
    row_folds = [int(key) if key.isdecimal() else parse_fold_from_name(key) for key in keys]
    available_folds = {fold for fold in row_folds if fold is not None}
    repeats_images = 2 * len({sample.path for sample in samples}) <= len(samples)
    if not available_folds or (requested_fold is None and not repeats_images):
        return samples, None
    fold = select_fold(available_folds, requested_fold, annotations.table.file)
    rows = list(zip(samples, row_folds, strict=True))
    if repeats_images:
        return [sample for sample, row_fold in rows if row_fold in (fold, None)], fold
    held_out_split: Split = "val" if any(sample.split for sample in samples) else "test"
    fold_samples = []
    for sample, row_fold in rows:
        is_held_out = row_fold == fold and sample.split != "test"
        fold_samples.append(sample._replace(split=held_out_split if is_held_out else sample.split or "train"))
    return fold_samples, fold


def _select_preferred(tables: list[ListedTable]) -> list[ListedTable]:
    """Return the shallowest of `tables`, in the preferred format. They must be in different directories."""

    def rank_table(table: ListedTable) -> tuple[bool, int, int]:
        depth = len(get_table_base(table.file).parts)
        return table.fold is None, depth, TABLE_SUFFIXES.index(table.file.suffix.lower())

    best_rank = min(map(rank_table, tables), default=None)
    tables_by_base: dict[Path, ListedTable] = {}
    for table in tables:
        if rank_table(table) != best_rank:
            continue
        other = tables_by_base.setdefault(get_table_base(table.file), table)
        if other.samples != table.samples:
            raise InputError(
                f"{other.file.parent}: both {other.file.name} and {table.file.name} list images. "
                "Set data.path to one of them."
            )
    return list(tables_by_base.values())


def _check_unused_tables(search: TableSearch, selected: list[ListedTable], root: Path) -> None:
    """Raise the error of a table that would have been selected if it were valid.

    Only the test split may have a table without labels.
    """
    selected_splits = {table.split for table in selected}
    selected_suffixes = {table.file.suffix for table in selected}
    selected_names = {table.file.name for table in selected}

    def is_required(file: Path) -> bool:
        split = _parse_table_split(file, root)
        if split is None:
            return selected_splits == {None} and file.name in selected_names
        return split not in selected_splits and file.suffix in selected_suffixes

    for file, error in search.errors.items():
        is_unlabeled = isinstance(error, NotALabelTableError)
        if is_required(file) and not (is_unlabeled and _parse_table_split(file, root) == "test"):
            raise error
    for table in search.tables:
        if table.split == "train" and is_required(table.file):
            table.annotations.check_has_labels()
