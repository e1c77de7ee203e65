import click

import kerasrecipes


@click.command("list")
def command() -> None:
    """List the bundled recipes and suites."""
    recipes = kerasrecipes.list_recipes()
    width = max(map(len, recipes))
    for name, description in recipes.items():
        click.echo(f"{name:{width}}  {description}")
