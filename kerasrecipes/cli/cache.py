import click

import kerasrecipes


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as `cache clear`.")
def command(action: str, clear: bool) -> None:
    """Show or clear the feature cache.

    Clearing keeps what a running process is using, and any file that kerasrecipes did not write.
    """
    if clear or action == "clear":
        click.echo(f"Freed {kerasrecipes.clear_cache() / 1e6:,.0f} MB.")
    usage = kerasrecipes.cache_usage()
    click.echo(f"{usage.folder}: {usage.bytes / 1e6:,.0f} MB; features are capped at {usage.cap / 1e6:,.0f} MB")
