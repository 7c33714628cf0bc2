"""The result of listing a data source: its samples, how they were found, and what was skipped."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from plantcompress.console import log_status
from plantcompress.data.samples import Sample


@dataclass(frozen=True, kw_only=True)
class DatasetListing:
    """The samples of a data source.

    Attributes:
        samples: The labeled images.
        root: The directory of the data. For a .zip file or a built-in dataset, it is in the cache.
        class_root: The directory that contains the class or split directories, or None for tables.
        layout: The name of the detected layout, such as "class directories".
        tables: The table and class-name files that were read, relative to `root`.
        class_names_file: The file beside the tables that names their labels, if there is one.
        columns: The table column that was used for each of `path`, `label`, `split`, `group` and `fold`.
        fold: The fold that was used, or None if the data has no folds.
        merged_labels: The class of each label that is a spelling variant of it.
        skipped: By path, the reason for skipping each file or directory that yields no sample.
    """

    samples: list[Sample]
    root: Path
    class_root: Path | None = None
    layout: str
    tables: list[str] = field(default_factory=list)
    class_names_file: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)
    fold: int | None = None
    merged_labels: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def skip_samples(self, is_skipped: Callable[[Sample], bool], reason: str) -> DatasetListing:
        """Return a copy in which the samples that satisfy `is_skipped` are skipped for `reason`."""
        samples = [sample for sample in self.samples if not is_skipped(sample)]
        skipped = {sample.path: reason for sample in self.samples if is_skipped(sample)}
        return replace(self, samples=samples, skipped=self.skipped | skipped)

    def count_skip_reasons(self) -> dict[str, int]:
        """Return the number of skipped paths for each reason, in descending order."""
        return dict(Counter(self.skipped.values()).most_common())

    def format_summary(self) -> list[str]:
        """Return lines that state the layout, columns, fold, merged labels and skipped files."""
        sentences = [f"Layout: {self.layout}."]
        if self.tables:
            sentences.append(f"Tables: {', '.join(self.tables)}.")
        if self.columns:
            columns = ", ".join(f"{role}={name}" for role, name in self.columns.items())
            sentences.append(f"Columns: {columns}.")
        if self.fold is not None:
            sentences.append(f"Fold: {self.fold} (data.fold).")
        lines = [" ".join(sentences)]
        lines += [f'Merged the label "{label}" into "{name}".' for label, name in self.merged_labels.items()]
        examples = {reason: path for path, reason in reversed(self.skipped.items())}
        for reason, count in self.count_skip_reasons().items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"Skipped {examples[reason]}{others}: {reason}.")
        return lines

    def log_summary(self) -> None:
        """Log `format_summary()` as status messages."""
        for line in self.format_summary():
            log_status(line)


def find_data_root(listing: DatasetListing) -> Path:
    """Return the data's directory if it contains every file, or else the files' common directory."""
    directories = set(map(os.path.dirname, (sample.path for sample in listing.samples)))
    common_directory = Path(os.path.commonpath([Path(name).absolute() for name in directories]))
    root = listing.root.absolute()
    return root if common_directory.is_relative_to(root) else common_directory


def relativize_paths(paths: list[str], root: Path) -> list[str]:
    """Return `paths` as POSIX paths relative to `root`. `relpath` is slow, so it runs once per directory."""
    path_parts = [os.path.split(path) for path in paths]
    directories = {directory for directory, _ in path_parts}
    prefixes = {directory: Path(os.path.relpath(directory, root)).as_posix() for directory in directories}
    return [f"{prefixes[directory]}/{name}".removeprefix("./") for directory, name in path_parts]
