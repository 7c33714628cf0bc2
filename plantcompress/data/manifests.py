"""Tables beside class directories: decide which of the two defines the labels, and add groups and splits."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from plantcompress.data.labels import get_label_key
from plantcompress.data.listing import DatasetListing
from plantcompress.data.table_layouts import ListedTable, describe_tables
from plantcompress.errors import InputError

# The fraction of rows with the most frequent label of their directory, above which directories are classes.
MIN_DIRECTORY_PURITY = 0.9


def overrides_directories(listing: DatasetListing, tables: list[ListedTable]) -> bool:
    """Return whether the directories of `listing` are batches of images, whose labels are in `tables`.

    Raises:
        InputError: The labels of the tables and of the directories are unrelated, and both are plausible.
    """
    directories = {sample.path: sample.label for sample in listing.samples}
    tables = [table for table in tables if table.annotations.has_primary_labels()]
    rows = [sample for table in tables for sample in table.samples if sample.label]
    pair_counts = Counter((directories[row.path], row.label) for row in rows if row.path in directories)
    if not pair_counts:
        # The labeled images are elsewhere, so these directories hold something else.
        return bool(rows)
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    agreeing_count = 0
    for (directory, label), count in pair_counts.items():
        label_counts[directory][label] = count
        if get_label_key(label) in (get_label_key(directory), get_label_key(directory.rpartition("/")[2])):
            agreeing_count += count
    if 2 * agreeing_count >= pair_counts.total():
        return False
    majority_count = sum(max(counts.values()) for counts in label_counts.values())
    is_pure = majority_count >= MIN_DIRECTORY_PURITY * pair_counts.total()
    if is_pure and len({label for _, label in pair_counts}) >= len(label_counts):
        return False
    if len({re.sub(r"\d+", "", directory) for directory in label_counts}) == 1:
        return True
    if is_pure:
        return False
    raise InputError(
        f"{tables[0].file}: its labels differ from the names of the directories, such as "
        f'"{min(label_counts)}". Set data.path to this file to use its labels, or move it out of '
        f"{listing.root} to use the directories as classes."
    )


def apply_manifests(listing: DatasetListing, tables: list[ListedTable]) -> DatasetListing:
    """Add the groups of `tables` to the samples of `listing`, and their splits where it defines none."""
    has_splits = any(sample.split for sample in listing.samples)
    samples = {sample.path: sample for sample in listing.samples}
    used_tables = []
    for table in tables:
        rows = [row for row in table.samples if row.path in samples]
        values = {"group": {row.path: row.group for row in rows if row.group}}
        if not has_splits:
            values["split"] = {row.path: row.split for row in rows if row.split}
        for role, values_by_path in values.items():
            for path, value in values_by_path.items():
                if getattr(samples[path], role) not in (None, value):
                    raise InputError(
                        f"{table.file}: another table gives {path} a different {role}. "
                        "Set data.path to one of the tables."
                    )
                samples[path] = samples[path]._replace(**{role: value})  # type: ignore[arg-type]
        if any(values.values()):
            used_tables.append(table)
    if not used_tables:
        return listing
    listing = describe_tables(listing, used_tables)
    unused_roles = ("label", "split") if has_splits else ("label",)
    return replace(
        listing,
        samples=list(samples.values()),
        layout=f"{listing.layout} with a manifest",
        columns={role: name for role, name in listing.columns.items() if role not in unused_roles},
    )
