from pathlib import Path

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.cli.predict import echo_row


@click.command("suggest")
@click.argument("run")
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path), metavar="FOLDER...")
@click.option("--count", type=click.IntRange(min=1), default=50, show_default=True, help="How many images to select.")
@arguments.cache
def command(run: str, images: tuple[Path, ...], count: int, cache: bool) -> None:
    """Select the images to label next, as CSV.

    They are diverse images on which the run is uncertain, each with its prediction. The most useful come first.
    """
    for index, prediction in enumerate(kerasrecipes.suggest(run, images, count, cache=cache)):
        echo_row(prediction.to_record(), with_header=not index)
