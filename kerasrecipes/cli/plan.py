import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters


@click.command("plan")
@click.argument("recipe")
@arguments.overrides
def command(recipe: str, overrides: tuple[str, ...]) -> None:
    """Show what a run would do, and estimate its time and disk space."""
    click.echo(escape_control_characters(kerasrecipes.plan(recipe, overrides).text))
