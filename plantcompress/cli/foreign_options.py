"""The options with which `measure` takes another tool's ONNX file."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from plantcompress.recipe.config import RgbValues


def add_foreign_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--classes`, `--mean`, `--std` and `--out` to `command`."""
    options = [
        click.option(
            "--classes", metavar="A,B,...|FILE", help="Another tool's .onnx: its class names in output order."
        ),
        click.option(
            "--mean", metavar="R,G,B", callback=_parse_rgb_values, help="Its mean, for pixels in [0, 1]."
        ),
        click.option(
            "--std",
            metavar="R,G,B",
            callback=_parse_rgb_values,
            help="Its standard deviation, for pixels in [0, 1].",
        ),
        click.option(
            "--out",
            "output_directory",
            type=click.Path(path_type=Path),
            metavar="DIR",
            help="Write its report here, for `report` to merge with runs.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _parse_rgb_values(_context: click.Context, option: click.Parameter, text: str | None) -> RgbValues | None:
    """Parse three comma-separated numbers, or one that applies to every channel."""
    if text is None:
        return None
    try:
        values = [float(part) for part in text.strip("[]").split(",")]
        red, green, blue = 3 * values if len(values) == 1 else values
    except ValueError:
        raise click.BadParameter("expected three numbers, such as 0.485,0.456,0.406") from None
    if not all(map(math.isfinite, values)) or (option.name == "std" and min(values) <= 0):
        raise click.BadParameter("the values must be finite, and those of --std positive")
    return red, green, blue
