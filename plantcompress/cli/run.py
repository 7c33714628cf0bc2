"""`plantcompress run`, and the options and output that `chain` shares with it."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plantcompress.cli import options, output
from plantcompress.cli.exit_codes import ExitCode, get_exit_code

if TYPE_CHECKING:
    from plantcompress.recipe.loader import Recipe

DRY_RUN_JSON_FORMAT = 1
RUN_OPTIONS = [
    click.option("--data", metavar="PATH", help="The dataset. Overrides the recipe's data.path."),
    click.option(
        "--out", "output_directory", type=Path, metavar="DIR", help="Output directory. Default: runs/NAME."
    ),
    click.option(
        "--set",
        "assignments",
        metavar="KEY=VALUE",
        multiple=True,
        help="Override a recipe key, such as student.epochs=3.",
    ),
    click.option("--only", metavar="NAME", help="Build only this stage or model, and its dependencies."),
    click.option(
        "--dry-run", is_flag=True, help="List the models and estimate time and disk use; do not train."
    ),
    click.option(
        "--ray", "ray_address", metavar="ADDRESS", help="Distribute the branches over this Ray cluster."
    ),
    options.json_option,
    options.verbose_option,
]


def add_run_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` with `RUN_OPTIONS`, in their order."""
    for option in reversed(RUN_OPTIONS):
        function = option(function)
    return function


@click.command("run")
@click.argument("sources", metavar="RECIPE...", nargs=-1, required=True)
@add_run_options
def run_command(
    sources: tuple[str, ...], data: str | None, assignments: tuple[str, ...], **execution_options: Any
) -> ExitCode:
    """Run recipes: YAML files or built-in names."""
    from plantcompress.recipe.loader import load_recipe, parse_overrides

    recipe = load_recipe(sources, data, parse_overrides(assignments))
    return execute_recipe(recipe, **execution_options)


def execute_recipe(
    recipe: Recipe,
    *,
    output_directory: Path | None,
    only: str | None,
    ray_address: str | None,
    dry_run: bool,
    as_json: bool,
) -> ExitCode:
    """Run `recipe` and print its report, or print its plan if `dry_run`."""
    if dry_run:
        _print_plan(recipe, only, as_json)
        return ExitCode.SUCCESS

    from plantcompress.pipeline.runner import run_recipe

    report = run_recipe(recipe, output_directory=output_directory, only=only, ray_address=ray_address)
    output.print_report(report, as_json)
    return get_exit_code(passed=not report.failures)


def _print_plan(recipe: Recipe, only: str | None, as_json: bool) -> None:
    from plantcompress.pipeline.cost_model import estimate_run
    from plantcompress.pipeline.graph import plan_recipe, select_required_nodes

    nodes = select_required_nodes(plan_recipe(recipe), only)
    models = [node.summarize() for node in nodes]
    estimate = estimate_run(nodes, recipe.spec)
    if as_json:
        output.print_json(
            {"format": DRY_RUN_JSON_FORMAT, "recipe": recipe.name, "models": models, "estimate": estimate}
        )
        return
    rows = [[cell or "" for cell in model.values()] for model in models]
    output.print_table(["Model", "Stage", "From", "Teacher"], rows, left_aligned_count=4)
    output.print_text(f"\n{estimate}")
