from pathlib import Path

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters


@click.command("audit")
@click.argument("source", metavar="RECIPE_OR_FOLDER")
@arguments.overrides
@arguments.out
def command(source: str, overrides: tuple[str, ...], out: Path | None) -> None:
    """Find duplicates, leaks, wrong labels and outliers.

    It writes findings.csv, an HTML report and corrected.csv, a table that `run` takes. It changes none of your
    files. A CSV table works as the source too.
    """
    click.echo(escape_control_characters(repr(kerasrecipes.audit(source, overrides, out=out))))
