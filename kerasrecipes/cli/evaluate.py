import json

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import log_info


@click.command("evaluate")
@click.argument("run")
@click.argument("source", metavar="FOLDER_OR_TABLE")
@arguments.overrides
@click.option("--unlabelled", is_flag=True, help="Ignore any labels, and report drift.")
@click.option("--group-by", metavar="NAME", help="For drift, the column of group IDs, 'directory' or 'none'.")
def command(run: str, source: str, overrides: tuple[str, ...], unlabelled: bool, group_by: str | None) -> None:
    """Score a run on new images, or report their drift, as JSON.

    Labelled images are scored, with classes matched by name. KEY=VALUE sets data keys, as in data.drop=[unsure].
    Unlabelled images are compared with the run's held-out images.
    """
    result = kerasrecipes.evaluate(run, source, overrides, unlabelled=unlabelled, group_by=group_by)
    click.echo(json.dumps(values := result.model_dump(), indent=2))
    log_info(" ".join([*values.get("notes", ()), result.sentence]))
