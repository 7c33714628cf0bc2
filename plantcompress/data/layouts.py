"""Detect the layout of a directory: class directories, tables, or both."""

from dataclasses import replace
from pathlib import Path

from plantcompress.data.archives import ARCHIVE_SUFFIXES
from plantcompress.data.class_names import find_class_names_file
from plantcompress.data.directories import find_dataset_root, list_class_directories, scan_data_directory
from plantcompress.data.labels import find_missing_value_labels
from plantcompress.data.listing import DatasetListing
from plantcompress.data.manifests import apply_manifests, overrides_directories
from plantcompress.data.published import PLANTNET_SPECIES_FILE, list_plantnet
from plantcompress.data.samples import parse_split_from_name
from plantcompress.data.table_layouts import (
    ListedTable,
    TableSearch,
    combine_tables,
    get_table_base,
    list_table_candidates,
    search_tables,
    select_label_tables,
)
from plantcompress.data.tables import UNSUPPORTED_TABLE_SUFFIXES, InvalidRowError, NotALabelTableError
from plantcompress.errors import InputError
from plantcompress.images import NOT_AN_IMAGE, DirectoryScan
from plantcompress.recipe.schema import DataSpec


def list_directory(directory: Path, spec: DataSpec) -> DatasetListing:
    """List the samples below `directory`. Every other file is a table that was read, or is skipped."""
    scan = scan_data_directory(directory)
    if str(directory) in scan.skipped:
        raise InputError(f"{directory}: {scan.skipped[str(directory)]}.")
    root = find_dataset_root(directory, scan.image_paths)
    plantnet_roots = [
        path for path in (root, root.parent) if str(path / PLANTNET_SPECIES_FILE) in scan.skipped
    ]
    if plantnet_roots:
        listing = replace(list_plantnet(plantnet_roots[0], scan.image_paths), root=directory)
    else:
        listing = _detect_layout(directory, root, scan, spec)

    listed_paths = {sample.path for sample in listing.samples}
    reason = "not listed in a table" if listing.fold is None else f"not in fold {listing.fold}"
    unlisted = {path: reason for path in scan.image_paths if path not in listed_paths}
    read_files = listed_paths | {str(directory / name) for name in listing.tables} | {str(spec.class_names)}
    skipped = scan.skipped | unlisted | listing.skipped
    return replace(listing, skipped={path: skipped[path] for path in skipped if path not in read_files})


def _detect_layout(directory: Path, root: Path, scan: DirectoryScan, spec: DataSpec) -> DatasetListing:
    """Use the class directories of `root` if there are any, unless tables or the recipe say otherwise."""
    search = search_tables(directory, root, scan, spec)
    label_tables = [table for table in search.tables if table.annotations.has_labels()]
    has_table_options = bool(spec.root or spec.columns.get("label"))
    try:
        listing = replace(list_class_directories(root, scan.image_paths, spec.fold), root=directory)
    except InputError:
        if not label_tables:
            raise
        return _list_label_tables(directory, root, scan, search, spec)
    if label_tables and (has_table_options or _prefers_tables(listing, label_tables)):
        return _list_label_tables(directory, root, scan, search, spec)
    if not listing.samples or (has_table_options and search.errors):
        raise _explain_missing_labels(directory, scan, search)

    for file, error in search.errors.items():
        # Ignoring these would lose a manifest's groups and splits, or make classes of a table's directories.
        is_malformed_csv = file.suffix.lower() == ".csv" and not isinstance(error, NotALabelTableError)
        if isinstance(error, InvalidRowError) or (is_malformed_csv and _has_precedence(file, listing)):
            raise error
    skipped = {str(file): _get_error_reason(file, error, directory) for file, error in search.errors.items()}
    skipped |= {str(table.file): "the directories define the labels" for table in search.tables}
    return apply_manifests(replace(listing, skipped=listing.skipped | skipped), search.tables)


def _prefers_tables(listing: DatasetListing, tables: list[ListedTable]) -> bool:
    """Return whether `tables`, and not the class directories of `listing`, define the labels."""
    if len({sample.label for sample in listing.samples}) < 2:
        return True
    if any(
        table.annotations.has_primary_labels() and _has_precedence(table.file, listing) for table in tables
    ):
        return True
    return overrides_directories(listing, tables)


def _has_precedence(file: Path, listing: DatasetListing) -> bool:
    """Return whether the location of the table `file` makes it the source, whatever the directories are.

    That holds beside the only image directory, and for a train table without split directories.
    """
    if listing.class_root is not None and get_table_base(file) in listing.class_root.parents:
        return True
    return parse_split_from_name(file.stem) == "train" and not any(sample.split for sample in listing.samples)


def _list_label_tables(
    directory: Path, root: Path, scan: DirectoryScan, search: TableSearch, spec: DataSpec
) -> DatasetListing:
    """List the label tables of `search`, with the class-name file that belongs to them."""
    listing = combine_tables(select_label_tables(search, root), directory)
    candidates = [
        file for file in list_table_candidates(scan.skipped) if scan.skipped[str(file)] == NOT_AN_IMAGE
    ]
    unused_files = [
        file for file in candidates if file.relative_to(directory).as_posix() not in listing.tables
    ]
    listing = replace(listing, skipped=dict.fromkeys(map(str, unused_files), "an unused table or text file"))
    if spec.class_names is not None or spec.columns.get("label"):
        return listing
    labels = {sample.label for sample in listing.samples if sample.split != "test"}
    names_file = find_class_names_file(unused_files, labels - find_missing_value_labels(labels))
    if names_file is None:
        return listing
    tables = [*listing.tables, names_file.relative_to(directory).as_posix()]
    return replace(listing, tables=tables, class_names_file=names_file)


def _get_error_reason(file: Path, error: InputError, directory: Path) -> str:
    """Return `error` as a skip reason. Reports store it, so it must not contain `directory`."""
    if isinstance(error, NotALabelTableError):
        return NOT_AN_IMAGE
    message = str(error).removeprefix(str(file)).replace(str(directory), directory.name)
    return f"an unusable table ({message.strip(': .')})"


def _explain_missing_labels(directory: Path, scan: DirectoryScan, search: TableSearch) -> InputError:
    """Return the error that names the most likely reason for finding no labeled images."""
    errors = dict(search.errors)
    for table in search.tables:
        try:
            table.annotations.check_has_labels()
        except InputError as error:
            errors = {table.file: error} | errors
    likely_files = [file for file in errors if file.suffix.lower() not in (".txt", ".xml", ".json")]
    likely_files += [file for file, error in errors.items() if not isinstance(error, NotALabelTableError)]
    if likely_files:
        return errors[min(likely_files, key=lambda file: parse_split_from_name(file.stem) == "test")]

    def find_file(suffixes: tuple[str, ...]) -> str | None:
        return next((path for path in scan.skipped if path.lower().endswith(suffixes)), None)

    archive = find_file(ARCHIVE_SUFFIXES)
    unsupported_table = find_file(UNSUPPORTED_TABLE_SUFFIXES)
    if archive:
        hint = f"Extract the archives, such as {archive}, or set data.path to a .zip file."
    elif unsupported_table:
        hint = f"The format of {unsupported_table} is not supported. Export it as image files and a CSV file."
    elif scan.image_paths:
        hint = (
            f"Found {len(scan.image_paths):,} images, but no class directories and no table of labels. "
            "Bounding boxes and masks are not supported."
        )
    elif scan.skipped:
        path, reason = next(iter(scan.skipped.items()))
        hint = f"Skipped {len(scan.skipped):,} files, such as {path}: {reason}."
    else:
        hint = "The directory is empty."
    return InputError(f"{directory}: no labeled images. {hint}")
