import shlex
from pathlib import Path

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters, log_info


@click.command("init")
@click.argument("source", metavar="FOLDER_OR_TABLE")
@arguments.overrides
@click.option("--out", type=arguments.PATH, metavar="FILE", help="Where to write.  [default: NAME.yaml]")
def command(source: str, overrides: tuple[str, ...], out: Path | None) -> None:
    """Inspect your data and write a first recipe.

    KEY=VALUE sets data keys, as in data.columns.label=kind.
    """
    path = kerasrecipes.init(source, overrides, out=out)
    click.echo(escape_control_characters(path.read_text(encoding="utf-8")), nl=False)
    log_info(f"Wrote {path}. Next: kerasrecipes run {shlex.quote(str(path))}")
