"""`plantcompress audit`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from plantcompress.cli import options, output

if TYPE_CHECKING:
    from plantcompress.data.audit import AuditReport, BackgroundBias, DuplicateGroup

MAX_LISTED_GROUPS = 20
MAX_LISTED_PATHS_PER_GROUP = 4


@click.command("audit")
@click.argument("data")
@options.json_option
@options.verbose_option
def audit_command(data: str, as_json: bool) -> None:
    """Find unreadable files, duplicates and background bias.

    DATA is a directory, a .zip file, a table, a built-in dataset, or a recipe whose `data` describes one.
    """
    from plantcompress.data.audit import audit_dataset
    from plantcompress.recipe.loader import load_recipe
    from plantcompress.recipe.paths import resolve_path
    from plantcompress.recipe.schema import DataSpec

    if data.lower().endswith((".yaml", ".yml")):
        data_spec = load_recipe([data]).spec.data
    else:
        data_spec = DataSpec(path=resolve_path(data, Path.cwd()))
    report = audit_dataset(data_spec)
    if as_json:
        output.print_json(report)
        return
    _print_image_counts(report)
    _print_duplicates(report.duplicates)
    if report.groups_across_splits:
        examples = ", ".join(report.groups_across_splits[:MAX_LISTED_GROUPS])
        output.print_text(
            f"Groups in more than one split: {len(report.groups_across_splits):,} ({examples})."
        )
    if report.background is not None:
        _print_background_bias(report.background)


def _print_image_counts(report: AuditReport) -> None:
    rows = [[class_name, *split_counts.values()] for class_name, split_counts in report.counts.items()]
    output.print_table(["Class", "Train", "Val", "Test"], rows)
    output.print_text(
        f"\n{report.photos:,} images in {len(report.counts):,} classes. "
        f"Unreadable: {len(report.unreadable):,}. Skipped: {len(report.skipped):,}."
    )
    for path, error_message in report.unreadable.items():
        output.print_text(f"  {path}: {error_message}")


def _print_duplicates(groups: list[DuplicateGroup]) -> None:
    exact_count = sum(1 for group in groups if group.exact)
    cross_split_count = sum(1 for group in groups if group.across_splits)
    label_conflict_count = sum(1 for group in groups if group.two_labels)
    output.print_text(
        f"Duplicate groups: {exact_count:,} exact and {len(groups) - exact_count:,} near. "
        f"Across splits: {cross_split_count:,}. With conflicting labels: {label_conflict_count:,}."
    )
    for group in sorted(groups, key=_count_problems, reverse=True)[:MAX_LISTED_GROUPS]:
        members = list(zip(group.paths, group.splits, group.labels, strict=True))[:MAX_LISTED_PATHS_PER_GROUP]
        lines = [f"{path} ({split}, {label})" for path, split, label in members]
        output.print_text("  " + "\n    = ".join(lines))
    if len(groups) > MAX_LISTED_GROUPS:
        output.print_text("  --json lists all groups.")


def _count_problems(group: DuplicateGroup) -> int:
    return [group.across_splits, group.two_labels].count(True)


def _print_background_bias(bias: BackgroundBias) -> None:
    message = f"Background bias: border-pixel accuracy is {bias.accuracy:.1%}; chance is {bias.chance:.1%}."
    if bias.telling:
        message += " The background predicts the class, so expect lower accuracy on other backgrounds."
    output.print_text(message)
