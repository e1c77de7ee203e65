from typing import Any

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters


@click.command("run")
@click.argument("recipe")
@arguments.overrides
@arguments.out
@click.option("--tensorboard", is_flag=True, help="Also write TensorBoard logs into the run's directory.")
@arguments.tracker
def command(recipe: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Train, evaluate and save a model.

    RECIPE is a YAML file, a CSV table, the name of a bundled recipe or a run's directory. KEY=VALUE changes a
    setting, as in training.epochs=5. The same command again resumes an unfinished run.
    """
    click.echo(escape_control_characters(repr(kerasrecipes.run(recipe, overrides, **options))))
