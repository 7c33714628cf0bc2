"""Directory layouts: `CLASS/IMAGE` and `SPLIT/CLASS/IMAGE`. A class may be a nested directory."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from plantcompress.cache import CHECKSUM_FILE
from plantcompress.data.listing import DatasetListing
from plantcompress.data.samples import (
    GENERIC_WORDS,
    SPLIT_ALIASES,
    Sample,
    Split,
    normalize_label,
    parse_fold_from_name,
    parse_split_from_name,
    select_fold,
    split_words,
)
from plantcompress.errors import InputError
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.images import DirectoryScan, scan_directory

# The components of a directory's path, relative to the dataset root.
DirectoryParts = tuple[str, ...]
RUN_ENTRY_NAMES = {*RunDirectory.FILE_NAMES, RunDirectory.MODELS_NAME}


def scan_data_directory(directory: Path | str) -> DirectoryScan:
    """Scan `directory`, skipping run directories, cache entries and Python environments."""
    return scan_directory(directory, _get_skip_reason)


def find_dataset_root(directory: Path, image_paths: list[str]) -> Path:
    """Return the directory below the wrappers of `directory`, each of which has one image subdirectory."""
    directories = [parts for parts in _group_by_directory(directory, image_paths) if parts]
    while len({parts[0] for parts in directories}) == 1 and directories[0][0].lower() not in SPLIT_ALIASES:
        directory /= directories[0][0]
        directories = [parts[1:] for parts in directories if len(parts) > 1]
    return directory


def list_class_directories(root: Path, image_paths: list[str], fold: int | None = None) -> DatasetListing:
    """List those of `image_paths` that are in a class directory of `root`. `fold` is `data.fold`."""
    unlabeled_paths = _list_unlabeled_test_images(root, image_paths)
    if unlabeled_paths:
        other_paths = [path for path in image_paths if path not in unlabeled_paths]
        listing = list_class_directories(find_dataset_root(root, other_paths), other_paths, fold)
        skipped_tests = dict.fromkeys(unlabeled_paths, "in a test directory without class directories")
        return replace(listing, skipped=listing.skipped | skipped_tests)

    paths_by_directory = _group_by_directory(root, image_paths)
    fold_names = _find_fold_directories(paths_by_directory)
    used_fold = select_fold(fold_names, fold, root) if fold_names else None
    if used_fold is not None:
        root /= fold_names[used_fold]
        paths_by_directory = _group_by_directory(root, image_paths)

    assignments = _assign_splits_and_classes(root, paths_by_directory)
    samples = []
    skipped = {}
    for parts, paths in paths_by_directory.items():
        split, class_parts = assignments.get(parts, (None, ()))
        if class_parts:
            label = "/".join(map(normalize_label, class_parts))
            samples += [Sample(path, label, split) for path in paths]
        elif parts and parts not in assignments:
            skipped.update(dict.fromkeys(paths, "outside the train, val and test directories"))
        else:
            skipped.update(dict.fromkeys(paths, "not in a class directory"))
    # Directories are listed depth first, and a subdirectory may sort between two files.
    positions = {path: position for position, path in enumerate(image_paths)}
    samples.sort(key=lambda sample: positions[sample.path])
    has_splits = any(sample.split for sample in samples)
    layout = "split directories" if has_splits else "class directories"
    return DatasetListing(
        samples=samples, root=root, class_root=root, layout=layout, fold=used_fold, skipped=skipped
    )


def _get_skip_reason(entry_names: set[str]) -> str | None:
    if RunDirectory.REPORT_NAME in entry_names and len(entry_names & RUN_ENTRY_NAMES) > 1:
        return "a plantcompress run directory"
    if CHECKSUM_FILE in entry_names or "plantcompress-locks" in entry_names:
        return "a plantcompress cache directory"
    if "pyvenv.cfg" in entry_names or "conda-meta" in entry_names:
        return "a Python environment"
    return None


def _group_by_directory(root: Path, image_paths: list[str]) -> dict[DirectoryParts, list[str]]:
    """Group those of `image_paths` that are below `root` by their directory."""
    paths_by_parent = defaultdict(list)
    for path in image_paths:
        paths_by_parent[path.rpartition(os.sep)[0]].append(path)
    return {
        Path(parent).relative_to(root).parts: paths
        for parent, paths in paths_by_parent.items()
        if Path(parent).is_relative_to(root)
    }


def _list_unlabeled_test_images(root: Path, image_paths: list[str]) -> dict[str, None]:
    """Return, as an ordered set, the images of a test directory of `root` that has no class directories."""
    paths_by_directory = _group_by_directory(root, image_paths)
    for name in sorted({parts[0] for parts in paths_by_directory if parts}):
        if parse_split_from_name(name) == "test" and _rank_split_name(name) < 2:
            members = [parts for parts in paths_by_directory if parts[:1] == (name,)]
            if max(map(len, members)) <= _count_wrappers(members, "test"):
                return dict.fromkeys(path for parts in members for path in paths_by_directory[parts])
    return {}


def _find_fold_directories(directories: Collection[DirectoryParts]) -> dict[int, str]:
    """Return the directory name of each fold in the layout `FOLD/SPLIT/CLASS`; empty for another layout."""
    fold_names = {}
    for parts in filter(None, directories):
        fold = parse_fold_from_name(parts[0])
        if fold is None or len(parts) < 2 or parse_split_from_name(parts[1]) is None:
            return {}
        fold_names[fold] = parts[0]
    return fold_names


def _assign_splits_and_classes(
    root: Path, directories: Collection[DirectoryParts]
) -> dict[DirectoryParts, tuple[Split | None, DirectoryParts]]:
    """Return the split and the class components of each directory, omitting those outside the splits."""
    splits_by_name = _find_split_directories(root, directories)
    if not splits_by_name:
        return _assign_inner_splits(root, directories)
    assignments: dict[DirectoryParts, tuple[Split | None, DirectoryParts]] = {}
    for name, split in splits_by_name.items():
        members = [parts for parts in directories if parts[:1] == (name,)]
        depth = _count_wrappers(members, split)
        for parts in members:
            if any(part.lower() in SPLIT_ALIASES for part in parts[depth:]):
                raise _create_nested_split_error(root.joinpath(*parts))
            assignments[parts] = (split, parts[depth:])
    return assignments


def _find_split_directories(root: Path, directories: Collection[DirectoryParts]) -> dict[str, Split]:
    """Return the split of each top-level directory that is one.

    A name with an affix, such as `seg_train`, could be a class, so it requires a train directory with
    subdirectories. Names such as `train_augmented` yield to plainer names.
    """
    names = sorted({parts[0] for parts in directories if parts})
    parent_names = {parts[0] for parts in directories if len(parts) > 1}
    train_ranks = [_rank_split_name(name) for name in parent_names if parse_split_from_name(name) == "train"]
    if not train_ranks:
        max_rank = 0
    elif min(train_ranks) < 2 or sum(parse_split_from_name(name) is not None for name in names) < 2:
        max_rank = 1
    else:
        max_rank = 2
    names_by_split: dict[Split, str] = {}
    for name in sorted(names, key=_rank_split_name):
        split = parse_split_from_name(name)
        if split is None or _rank_split_name(name) > max_rank:
            continue
        other_name = names_by_split.setdefault(split, name)
        if other_name != name and _rank_split_name(other_name) == _rank_split_name(name):
            raise InputError(
                f"{root}: {other_name}/ and {name}/ both define the {split} split. Remove one of them."
            )
    return {name: split for split, name in names_by_split.items()}


def _rank_split_name(name: str) -> int:
    """Return 0 for a split's own name, 1 if it has only generic affixes (`test_set`), and otherwise 2."""
    if name.lower() in SPLIT_ALIASES:
        return 0
    return 1 if set(split_words(name)) <= {*SPLIT_ALIASES, *GENERIC_WORDS} else 2


def _count_wrappers(members: list[DirectoryParts], split: Split) -> int:
    """Return the number of components before the class: 2 for `train/train/CLASS` or `train/images/CLASS`."""
    depth = 1
    while len(names := {parts[depth] for parts in members if len(parts) > depth}) == 1:
        name = names.pop()
        if name.lower() not in GENERIC_WORDS and parse_split_from_name(name) != split:
            break
        depth += 1
    return depth


def _assign_inner_splits(
    root: Path, directories: Collection[DirectoryParts]
) -> dict[DirectoryParts, tuple[Split | None, DirectoryParts]]:
    """Assign the layouts `CLASS`, `CLASS/SPLIT` and `CROP/SPLIT/CLASS`, which cannot be mixed."""
    assignments: dict[DirectoryParts, tuple[Split | None, DirectoryParts]] = {}
    for parts in filter(None, directories):
        splits = [SPLIT_ALIASES[part.lower()] for part in parts if part.lower() in SPLIT_ALIASES]
        class_parts = tuple(part for part in parts if part.lower() not in SPLIT_ALIASES)
        assignments[parts] = (splits[0] if splits else None, class_parts)
    split_directories = [parts for parts, (split, _) in assignments.items() if split]
    depths = {len(class_parts) for _, class_parts in assignments.values()}
    if split_directories and (len(split_directories) < len(assignments) or len(depths) > 1):
        raise _create_nested_split_error(root.joinpath(*split_directories[0]))
    return assignments


def _create_nested_split_error(directory: Path) -> InputError:
    return InputError(
        f"{directory}: a split directory is inside a class directory. Use the layout SPLIT/CLASS/IMAGE, "
        "or set data.path to the directory that contains the split directories."
    )
