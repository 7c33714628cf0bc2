"""Options that several commands share, and options generated from the recipe schema."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plantcompress.console import configure_logging
from plantcompress.targets import TARGETS

if TYPE_CHECKING:
    from plantcompress.recipe.schema import Spec
    from plantcompress.recipe.yaml_parser import SourceMappedDict

# Keys whose list value may be typed without brackets: `--mean 0.5,0.5,0.5`.
RGB_KEYS = ("mean", "std")


def _enable_verbose_output(context: click.Context, _parameter: click.Parameter, verbose: bool) -> None:
    if not verbose:
        return
    configure_logging(verbose=True)
    output_suppression = context.find_object(ExitStack)
    if output_suppression is not None:
        output_suppression.close()


verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_enable_verbose_output,
    help="Show debug messages, tracebacks and the warnings of libraries.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
target_option = click.option(
    "--target", metavar="NAME", help=f"Deployment target: {', '.join(TARGETS)}. Default: onnxruntime."
)
timings_option = click.option(
    "--timings",
    "timing_files",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="The output of `measure --json` on a device.",
)


def format_flag(key: str) -> str:
    """Return the option for a recipe key: `--min-lr` for `min_lr`."""
    return f"--{key.replace('_', '-')}"


def create_spec_options(spec_type: type[Spec]) -> list[click.Parameter]:
    """Return one option for each key of `spec_type`. An option that is not given has the value None."""
    from plantcompress.recipe.reference import describe_field
    from plantcompress.recipe.schema import get_spec_fields, is_boolean_field

    spec_options: list[click.Parameter] = []
    for key, field in get_spec_fields(spec_type).items():
        flag = format_flag(key)
        help_text = describe_field(field)
        if is_boolean_field(field):
            negative_flag = format_flag(f"no_{key}")
            spec_options.append(click.Option([f"{flag}/{negative_flag}", key], default=None, help=help_text))
        else:
            spec_options.append(click.Option([flag, key], metavar="VALUE", help=help_text))
    return spec_options


def parse_option_values(option_values: Mapping[str, Any], command_name: str) -> SourceMappedDict:
    """Convert the options that were given to recipe values, each with its option as its location.

    Lists and mappings are parsed as YAML. Scalars stay strings, which the spec converts.
    """
    from plantcompress.recipe.yaml_parser import SourceMappedDict, parse_yaml

    values = SourceMappedDict(command_name)
    for key, value in option_values.items():
        if value is None:
            continue
        location = f"{command_name} {format_flag(key)}"
        if key in RGB_KEYS and value and not value.startswith("["):
            value = f"[{value}]"
        if str(value).startswith(("[", "{")):
            value = parse_yaml(value, location)
        values.set_value(key, value, location)
    return values
