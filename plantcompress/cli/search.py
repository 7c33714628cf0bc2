"""`plantcompress search`."""

import re
import time
from pathlib import Path

import click

from plantcompress.cli import options, output
from plantcompress.cli.exit_codes import ExitCode, get_exit_code
from plantcompress.errors import InputError

SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
# A number and the initial of its unit, which may be spelled out: "1h", "30 min", "2.5 seconds".
DURATION_TERM_PATTERN = r"(\d*\.?\d+) *(h|m|s)(?:ours?|in(?:ute)?s?|ec(?:ond)?s?)? *"


@click.command("search")
@click.option(
    "--data", metavar="PATH", required=True, help="The dataset: a directory, a .zip file or a table."
)
@click.option(
    "--out", "output_directory", type=Path, metavar="DIR", help="Output directory. Default: runs/search."
)
@click.option(
    "--from", "initial_model", type=Path, metavar="MODEL", help="A trained model to prune and distill from."
)
@click.option(
    "--max-size", metavar="SIZE", help="Maximum size of the deployed file, in bytes or with a unit: 100KB."
)
@click.option(
    "--max-ram", metavar="SIZE", help="Maximum RAM of one inference, in bytes or with a unit: 64KB."
)
@click.option("--max-gflops", metavar="GFLOPS", help="Maximum compute per image, in GFLOPs.")
@click.option(
    "--max-latency-ms", metavar="MS", help="Maximum median latency on this machine, in milliseconds."
)
@click.option(
    "--time",
    "duration",
    default="15m",
    metavar="TIME",
    help="Time limit with a unit, such as 90s or 1h30m. Default: 15m.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="N",
    help="Random seed of every stage. Default: 0.",
)
@options.target_option
@click.option(
    "--set", "assignments", metavar="data.KEY=VALUE", multiple=True, help="A data key, such as data.fold=1."
)
@options.json_option
@options.verbose_option
def search_command(
    data: str,
    output_directory: Path | None,
    initial_model: Path | None,
    duration: str,
    seed: int,
    target: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **budget_options: str | None,
) -> ExitCode:
    """Find the most accurate model within a budget and a time limit."""
    # The imports count against the time limit.
    deadline = time.monotonic() + parse_duration(duration)

    from plantcompress.model_search.search import search_model
    from plantcompress.recipe.loader import parse_overrides
    from plantcompress.recipe.schema import CheckSpec
    from plantcompress.recipe.yaml_parser import validate_spec

    budget = validate_spec(CheckSpec, options.parse_option_values(budget_options, "search"), "the budget")
    report = search_model(
        data=data,
        budget=budget,
        deadline=deadline,
        output_directory=output_directory,
        initial_model=initial_model,
        seed=seed,
        target=target,
        overrides=parse_overrides(assignments),
    )
    output.print_report(report, as_json)
    return get_exit_code(passed=not report.failures)


def parse_duration(text: str) -> float:
    """Return the number of seconds in a positive duration such as "90s" or "1h30m"."""
    terms = re.findall(DURATION_TERM_PATTERN, text.lower())
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in terms)
    if not re.fullmatch(f"(?:{DURATION_TERM_PATTERN})+", text.lower()) or seconds == 0:
        raise InputError(
            f"--time {text}: expected a positive duration with a unit, such as 90s, 15m or 1h30m."
        )
    return seconds
