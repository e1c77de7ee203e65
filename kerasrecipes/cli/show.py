import click

import kerasrecipes


@click.command("show")
@click.argument("recipe")
def command(recipe: str) -> None:
    """Print a bundled recipe or suite."""
    click.echo(kerasrecipes.show(recipe), nl=False)
