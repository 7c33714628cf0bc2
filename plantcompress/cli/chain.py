"""`plantcompress chain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from plantcompress.cli import options
from plantcompress.cli.exit_codes import ExitCode
from plantcompress.cli.run import add_run_options, execute_recipe
from plantcompress.errors import suggest_match

if TYPE_CHECKING:
    from plantcompress.recipe.yaml_parser import SourceMappedDict


class StageArguments(NamedTuple):
    """One stage of the command line: its kind, and its options by recipe key."""

    kind: str
    option_values: dict[str, Any]


class StageGroup(click.Group):
    """Generates one subcommand for each stage kind, with one option for each of its keys."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from plantcompress.recipe.stage_table import STAGES

        return list(STAGES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        from plantcompress.recipe.stage_table import STAGES

        if cmd_name not in STAGES:
            ctx.fail(f'There is no stage "{cmd_name}". {suggest_match(cmd_name, STAGES)}')
        spec_type = STAGES[cmd_name].spec
        command = click.Command(
            cmd_name,
            params=options.create_spec_options(spec_type),
            callback=lambda **option_values: StageArguments(cmd_name, option_values),
            help=spec_type.__doc__,
        )
        return options.verbose_option(command)


@click.group("chain", cls=StageGroup, chain=True, subcommand_metavar="STAGE [OPTIONS] STAGE [OPTIONS]...")
@add_run_options
@click.option(
    "--image-size",
    type=int,
    metavar="PIXELS",
    help="Height and width of the models' input in pixels. Default: 128.",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Random seed of every stage. Default: 0.")
@options.target_option
def chain_command(**_options: Any) -> None:
    """Run a recipe given as command-line arguments.

    For example: chain --data leaves train --arch leafnet2-m distill --arch leafnet2-s prune quantize
    """


@chain_command.result_callback()
def execute_chain(
    stages: list[StageArguments],
    data: str | None,
    assignments: tuple[str, ...],
    image_size: int | None,
    seed: int,
    target: str | None,
    **execution_options: Any,
) -> ExitCode:
    """Build a recipe from `stages`, the return values of the subcommands, and run it."""
    from plantcompress.recipe.loader import join_recipes, parse_overrides

    document = _create_recipe_document(stages, seed)
    if target is not None:
        document.set_value("target", target, "--target")
    overrides: dict[str, object] = {}
    if image_size is not None:
        overrides["data.image_size"] = image_size
    overrides |= parse_overrides(assignments)
    return execute_recipe(join_recipes([document], data, overrides), **execution_options)


def _create_recipe_document(stages: list[StageArguments], seed: int) -> SourceMappedDict:
    from plantcompress.recipe.paths import resolve_recipe_paths
    from plantcompress.recipe.yaml_parser import SourceMappedDict, attach_location

    document = attach_location({"name": "chain", "seed": seed, "stages": []}, "chain")
    for stage in stages:
        item = SourceMappedDict("chain")
        item[stage.kind] = options.parse_option_values(stage.option_values, stage.kind)
        document["stages"].append(item)
    resolve_recipe_paths(document, Path.cwd())
    return document
