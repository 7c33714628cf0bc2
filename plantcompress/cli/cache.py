"""`plantcompress cache`."""

import click

from plantcompress.cli import options, output


@click.command("cache")
@click.argument("action", type=click.Choice(["clear"]), required=False)
@options.verbose_option
def cache_command(action: str | None) -> None:
    """Show the cache's size and directory; `cache clear` empties it."""
    from plantcompress.cache import clear_cache, get_cache_directory, get_cache_size

    if action == "clear":
        clear_cache()
    output.print_text(f"{get_cache_size() / 1e6:,.1f} MB in {get_cache_directory()}")
