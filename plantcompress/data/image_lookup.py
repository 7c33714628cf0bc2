"""Resolve the path cells of a table against the image files that exist."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from plantcompress.data.samples import GENERIC_WORDS, Sample, Split, parse_split_from_name
from plantcompress.data.tables import InvalidRowError
from plantcompress.errors import InputError
from plantcompress.images import has_image_suffix

ROOT_DETECTION_PATH_COUNT = 50
# If this fraction of the paths is correct as written, the other files are missing and are not searched for.
MIN_LITERAL_FRACTION = 0.9
# Label Studio prepends a random prefix to the name of an uploaded file.
UPLOAD_PREFIX_PATTERN = re.compile("^[0-9a-f]{8}-")

# The split of a file's directories, or None for any, and the trailing components of its path.
LookupKey = tuple[Split | None, str]


class ImageLookup:
    """An index of the images below `directory` by their trailing path components, with and without suffix.

    `list_image_paths` is called once, at the first path that is not correct as written. `is_declared_root`
    means that `directory` is `data.root`.
    """

    def __init__(
        self, directory: Path, list_image_paths: Callable[[], list[str]], is_declared_root: bool = False
    ) -> None:
        self.directory = directory
        self._is_declared_root = is_declared_root
        self._list_image_paths = list_image_paths
        self._parent_names: set[str] = set()

    def resolve_paths(self, samples: list[Sample], roots: Sequence[Path], table_file: Path) -> list[Sample]:
        """Replace the path of each sample, a cell of `table_file`, with the path of its file.

        A cell is first read relative to the first of `roots` that contains listed images. A file that is
        not found keeps that path, and is later reported as unreadable.
        """
        cells = [sample.path.replace("\\", "/") for sample in samples]
        root = next((root for root in roots if _contains_any_file(root, cells)), roots[0])
        paths = [os.path.normpath(os.path.join(root, cell)) for cell in cells]  # noqa: PTH118 - 5x faster
        missing_indices = [index for index, path in enumerate(paths) if not os.path.isfile(path)]  # noqa: PTH113
        if len(missing_indices) > (1 - MIN_LITERAL_FRACTION) * len(paths):
            cells_by_path: dict[str, str] = {}
            literal_paths = set(paths)
            for index in missing_indices:
                path = self._find_image(samples[index]._replace(path=cells[index]), table_file)
                if path is None or path in literal_paths:
                    continue
                if cells_by_path.setdefault(path, cells[index]) != cells[index]:
                    raise InputError(
                        f'{table_file}: "{cells_by_path[path]}" and "{cells[index]}" both match {path}. '
                        "Correct the paths, or set data.root to the directory that they start from."
                    )
                paths[index] = path
            if not cells_by_path and len(missing_indices) == len(paths):
                raise InputError(
                    f'{table_file}: the listed images, such as "{cells[0]}", were not found in '
                    f"{self.directory}. Set data.root to their directory."
                )
        return [sample._replace(path=path) for sample, path in zip(samples, paths, strict=True)]

    @cached_property
    def _index(self) -> tuple[dict[LookupKey, str], Counter[LookupKey]]:
        """The last path with each key, and the number of paths with each key."""
        paths: dict[LookupKey, str] = {}
        counts: Counter[LookupKey] = Counter()
        parse_split = cache(parse_split_from_name)
        # The directory's own name is included, because the paths of a table may start with it.
        prefix_length = len(str(self.directory.parent).rstrip(os.sep)) + 1
        for path in self._list_image_paths():
            relative_path = path[prefix_length:].replace(os.sep, "/")
            split = next(filter(None, map(parse_split, reversed(relative_path.split("/")[1:-1]))), None)
            *parents, name = _normalize_path(relative_path).split("/")
            self._parent_names.update(parents[-1:])
            names = {name, name.rpartition(".")[0] or name}
            tails = [tail for name in names for tail in _list_tails([*parents, name])]
            keys: list[LookupKey] = [(key_split, tail) for key_split in {None, split} for tail in tails]
            counts.update(keys)
            paths.update(dict.fromkeys(keys, path))
        return paths, counts

    def _find_image(self, sample: Sample, table_file: Path) -> str | None:
        """Return the image with the longest trailing match. The split and the label break ties."""
        paths, counts = self._index
        *parents, name = _normalize_path(_strip_url(sample.path)).split("/")
        tails = _list_tails([*parents, name])
        if parents and not self._can_ignore_directories(parents):
            tails.pop()
        else:
            tails.append(UPLOAD_PREFIX_PATTERN.sub("", name))
            if has_image_suffix(name):
                tails.append(name.rpartition(".")[0])  # the images were converted to another format
        tail = next((tail for tail in tails if (None, tail) in paths), None)
        if tail is None:
            return None
        labeled_tail = f"{_normalize_path(sample.label)}/{tail}"
        for key in ((None, tail), (sample.split, tail), (None, labeled_tail), (sample.split, labeled_tail)):
            if counts[key] == 1:
                return paths[key]
        raise InvalidRowError(
            f'{table_file}: "{sample.path}" matches {counts[None, tail]} files, such as {paths[None, tail]}. '
            "Set data.root to the directory of the listed images."
        )

    def _can_ignore_directories(self, parents: list[str]) -> bool:
        """Return whether a path with the directories `parents` may match by its file name alone."""
        if parents[-1] in self._parent_names:
            return False  # a file of that name in another directory is a different image
        is_external = parents[0] in ("", ".", "..", "~") or parents[0].endswith(":")
        return is_external or self._is_declared_root or parents[-1] in GENERIC_WORDS


def _contains_any_file(root: Path, relative_paths: list[str]) -> bool:
    paths = relative_paths[:ROOT_DETECTION_PATH_COUNT]
    return any(os.path.isfile(root / path) for path in paths)  # noqa: PTH113 - never raises


def _normalize_path(path: str) -> str:
    """Remove the differences between file systems: case and Unicode normalization."""
    return unicodedata.normalize("NFC", path).lower()


def _list_tails(components: list[str]) -> list[str]:
    """Return the trailing parts of a path, longest first: `a/b/c`, `b/c`, `c`."""
    return ["/".join(components[start:]) for start in range(len(components))]


def _strip_url(cell: str) -> str:
    """Return the file path in a URL, such as Label Studio's `/data/local-files/?d=PATH`, or else `cell`."""
    if "?d=" in cell:
        return unquote(cell.partition("?d=")[2])
    if "://" in cell:
        return unquote(cell.partition("?")[0])
    return cell
