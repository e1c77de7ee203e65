from typing import Any

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters


@click.command("export")
@click.argument("run")
@click.option("--format", metavar="onnx|litert|saved_model", help="[default: by the suffix of --out, or onnx]")
@click.option("--out", type=arguments.PATH, help="Where to write.  [default: the run's name, here]")
@click.option("--quantize", type=click.Choice(["float16", "int8"], case_sensitive=False), help="Make it smaller.")
@click.option("--images", type=arguments.PATH, help="A directory of images to check on, if the run's data has moved.")
def command(run: str, **options: Any) -> None:
    """Write a run's model for another runtime.

    The file is run in that runtime and compared with the run on real images before it is moved to --out. A JSON file
    beside it has the classes and the resizing.
    """
    click.echo(escape_control_characters(repr(kerasrecipes.export(run, **options))))
