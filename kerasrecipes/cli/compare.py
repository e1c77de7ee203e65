import click

import kerasrecipes
from kerasrecipes.system.progress import escape_control_characters


@click.command("compare")
@click.argument("arguments", nargs=-1, required=True, metavar="RUN... [KEY=VALUE]...")
@click.option(
    "--on", metavar="FOLDER_OR_TABLE", help="Score the runs on these labelled images, and test the lead there."
)
def command(arguments: tuple[str, ...], on: str | None) -> None:
    """Compare runs.

    It shows their metrics, the differences between their recipes, and whether a lead is significant. With --on,
    KEY=VALUE sets data keys, as in data.drop=[unsure].
    """
    overrides = [argument for argument in arguments if argument.startswith("data.") and "=" in argument]
    runs = [argument for argument in arguments if argument not in overrides]
    click.echo(escape_control_characters(repr(kerasrecipes.compare(runs, on=on, overrides=overrides))))
