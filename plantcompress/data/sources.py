"""List the samples at `data.path` with their final class names."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from plantcompress.data.archives import ARCHIVE_SUFFIXES, extract_zip, find_enclosing_zip
from plantcompress.data.class_names import match_class_names, read_class_names, resolve_class_names
from plantcompress.data.directories import list_class_directories
from plantcompress.data.labels import find_missing_value_labels, find_multi_labels, find_spelling_variants
from plantcompress.data.layouts import list_directory
from plantcompress.data.listing import DatasetListing
from plantcompress.data.parallel_trees import check_class_directories
from plantcompress.data.published import list_plantvillage
from plantcompress.data.samples import Sample, normalize_label, rename_labels
from plantcompress.data.synthetic import get_synthetic_directory
from plantcompress.data.table_layouts import list_table_file
from plantcompress.errors import InputError, suggest_match
from plantcompress.images import find_images
from plantcompress.recipe.paths import BUILTIN_DATASETS, SYNTHETIC_DATASETS
from plantcompress.recipe.schema import DataSpec

SYNTHETIC_CREDIT = "Synthetic leaves drawn by plantcompress. The figures say nothing about real plants."
BUILTIN_CREDITS = {
    **dict.fromkeys(SYNTHETIC_DATASETS, SYNTHETIC_CREDIT),
    "plantvillage": "PlantVillage: Hughes and Salathé 2015; Mohanty, Hughes and Salathé 2016. CC BY-SA 3.0.",
}
MAX_PATH_SUGGESTION_CANDIDATES = 1000
# Up to this fraction of images with rows of different labels are labeling errors, which `audit` lists.
MAX_CONFLICTING_IMAGE_FRACTION = 0.05


def list_samples(spec: DataSpec) -> list[Sample]:
    """Return the samples of `list_dataset(spec)`."""
    return list_dataset(spec).samples


def list_dataset(spec: DataSpec) -> DatasetListing:
    """List the samples at `spec.path`, renamed by `spec.class_names` and filtered by `spec.classes`."""
    if spec.path is None:
        raise InputError("data.path is not set. Pass --data PATH, or set data.path in the recipe.")
    archive = find_enclosing_zip(Path(spec.path))
    if archive is None:
        return _resolve_classes(_list_source(spec.path, spec), spec)

    content_directory = extract_zip(archive)

    def redirect_path(path: object) -> object:
        if isinstance(path, str) and Path(path).is_relative_to(archive):
            return str(content_directory / Path(path).relative_to(archive))
        return path

    paths = {key: redirect_path(getattr(spec, key)) for key in ("path", "root", "class_names")}
    extracted_spec = spec.model_copy(update=paths)
    try:
        return _resolve_classes(_list_source(str(extracted_spec.path), extracted_spec), extracted_spec)
    except InputError as error:
        raise InputError(str(error).replace(str(content_directory), str(archive))) from None


def _list_source(source: str, spec: DataSpec) -> DatasetListing:
    """List `source`, which is the name of a built-in dataset, a table or a directory."""
    if source in SYNTHETIC_DATASETS:
        directory = get_synthetic_directory(source).absolute()
        return list_class_directories(directory, list(find_images(directory)))
    if source == "plantvillage":
        return list_plantvillage()
    path = Path(source).absolute()
    _check_path_exists(path)
    if path.is_dir():
        return list_directory(path, spec)
    if path.suffix.lower() in ARCHIVE_SUFFIXES:
        raise InputError(f"{path}: only .zip archives are read. Extract it and set data.path to the result.")
    return list_table_file(path, spec)


def _check_path_exists(path: Path) -> None:
    if path.exists():
        return
    sibling_names = [sibling.name for sibling in path.parent.glob("*")][:MAX_PATH_SUGGESTION_CANDIDATES]
    suggestion = suggest_match(path.name, [*sibling_names, *BUILTIN_DATASETS])
    # Only a close match ends with a question mark. A list of all sibling names would not help.
    hint = suggestion if suggestion.endswith("?") else ""
    raise InputError(f"{path}: no such file or directory (data.path). {hint}")


def _resolve_classes(listing: DatasetListing, spec: DataSpec) -> DatasetListing:
    """Convert the labels of `listing` to classes. A label that the recipe names is always a class."""
    if spec.fold is not None and listing.fold is None:
        raise InputError(f"{spec.path}: the data has no folds. Remove data.fold.")
    class_names = {} if spec.class_names is None else resolve_class_names(spec.class_names)
    selected_classes = {normalize_label(name) for name in spec.classes or ()}
    declared_labels = selected_classes | class_names.keys()
    listing = _skip_missing_values(listing, declared_labels)
    listing = _merge_spelling_variants(listing, declared_labels)
    listing = _skip_placeholder_test_split(listing, declared_labels)
    if not listing.samples:
        raise InputError(f"{spec.path}: no labeled images. Use one directory for each class, or a CSV file.")
    if spec.classes is None:
        if listing.class_root is not None:
            undeclared_labels = {sample.label for sample in listing.samples} - declared_labels
            check_class_directories(listing.class_root, undeclared_labels)
        elif listing.tables:
            _check_single_label(listing, declared_labels)
    if listing.class_names_file is not None:
        class_names = read_class_names(listing.class_names_file)
    if class_names:
        listing = _apply_class_names(listing, class_names, spec)
    if spec.classes is not None:
        listing = _filter_classes(listing, selected_classes)
    return listing


def _merge_spelling_variants(listing: DatasetListing, declared_labels: set[str]) -> DatasetListing:
    label_counts = Counter(sample.label for sample in listing.samples)
    variants = find_spelling_variants(label_counts, declared_labels)
    if not variants:
        return listing
    names = {label: variants.get(label, label) for label in label_counts}
    return replace(listing, samples=rename_labels(listing.samples, names), merged_labels=variants)


def _skip_missing_values(listing: DatasetListing, declared_labels: set[str]) -> DatasetListing:
    markers = find_missing_value_labels({sample.label for sample in listing.samples}) - declared_labels
    if markers:
        quoted_markers = ", ".join(f'"{marker}"' for marker in sorted(markers))
        reason = f"the label is a missing value ({quoted_markers})"
        listing = listing.skip_samples(lambda sample: sample.label in markers, reason)
    return listing


def _skip_placeholder_test_split(listing: DatasetListing, declared_labels: set[str]) -> DatasetListing:
    """Skip a test split whose only label is not a class, such as `test/unknown/` or `-1`."""
    test_labels = {sample.label for sample in listing.samples if sample.split == "test"}
    known_labels = {sample.label for sample in listing.samples if sample.split != "test"}
    if len(test_labels) == 1 and len(known_labels) > 1 and not test_labels & (known_labels | declared_labels):
        reason = f'the test split is unlabeled: its only label, "{min(test_labels)}", is not a class'
        listing = listing.skip_samples(lambda sample: sample.split == "test", reason)
    return listing


def _check_single_label(listing: DatasetListing, declared_labels: set[str]) -> None:
    """Raise `InputError` if the table of `listing` gives images several labels, in one row or in several."""
    labels_by_path = defaultdict(set)
    for sample in listing.samples:
        labels_by_path[sample.path].add(sample.label)
    source = listing.root / listing.tables[0]
    labels = {sample.label for sample in listing.samples}
    multi_labels = [label for label in find_multi_labels(labels) if label not in declared_labels]
    if multi_labels:
        raise InputError(
            f'{source}: multi-label data is not supported: "{multi_labels[0]}" lists several classes. '
            "Set data.classes to the labels to keep; a combination listed there is a class of its own."
        )
    conflicting_paths = [path for path, path_labels in labels_by_path.items() if len(path_labels) > 1]
    if len(conflicting_paths) > max(1, MAX_CONFLICTING_IMAGE_FRACTION * len(labels_by_path)):
        raise InputError(
            f"{source}: multi-label data is not supported: {len(conflicting_paths):,} images, such as "
            f"{conflicting_paths[0]}, have rows with different labels. Keep one row for each image."
        )


def _apply_class_names(
    listing: DatasetListing, class_names: dict[str, str], spec: DataSpec
) -> DatasetListing:
    labels = {sample.label for sample in listing.samples}
    names = match_class_names(labels, class_names)
    unnamed_labels = labels - names.keys()
    if unnamed_labels:
        names_source = listing.class_names_file or "data.class_names"
        raise InputError(f'{spec.path}: label "{min(unnamed_labels)}" is missing from {names_source}.')
    return replace(listing, samples=rename_labels(listing.samples, names))


def _filter_classes(listing: DatasetListing, selected_classes: set[str]) -> DatasetListing:
    available_classes = {sample.label for sample in listing.samples}
    unknown_classes = selected_classes - available_classes
    if unknown_classes:
        name = min(unknown_classes)
        raise InputError(f'data.classes: unknown class "{name}". {suggest_match(name, available_classes)}')
    return listing.skip_samples(lambda sample: sample.label not in selected_classes, "not in data.classes")
