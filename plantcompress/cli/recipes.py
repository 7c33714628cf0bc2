"""`plantcompress recipes`."""

import click

from plantcompress.cli import options, output
from plantcompress.errors import InputError, suggest_match


@click.command("recipes")
@click.argument("name", required=False)
@options.verbose_option
def recipes_command(name: str | None) -> None:
    """List the built-in recipes, or print one to copy."""
    from plantcompress.recipe.paths import list_builtin_recipes
    from plantcompress.recipe.yaml_parser import read_yaml

    recipe_files = list_builtin_recipes()
    if name is None:
        rows = [[recipe_name, read_yaml(file)["description"]] for recipe_name, file in recipe_files.items()]
        output.print_table(["Recipe", "Description"], rows, left_aligned_count=2)
    elif name in recipe_files:
        click.echo(recipe_files[name].read_text("utf-8"), nl=False)
    else:
        raise InputError(f'There is no built-in recipe "{name}". {suggest_match(name, recipe_files)}')
