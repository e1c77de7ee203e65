from pathlib import Path

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.errors import KerasRecipesError
from kerasrecipes.system.progress import escape_control_characters, log_info


@click.command("benchmark")
@click.argument("suite")
@arguments.overrides
@arguments.out
@arguments.tracker
def command(suite: str, overrides: tuple[str, ...], out: Path | None, tracker: str | None) -> None:
    """Run a suite of recipes and compare them in a table.

    SUITE is a YAML file or the name of a bundled suite. KEY=VALUE applies to every run, and seeds=[0,1] replaces the
    seeds. The same command again resumes.
    """
    result = kerasrecipes.benchmark(suite, overrides, out=out, tracker=tracker)
    click.echo(escape_control_characters(result.table), nl=False)
    log_info(f"Saved table.md, table.csv and report.html in {result.folder}")
    if failed_count := sum(row.status == "failed" for row in result.rows):
        raise KerasRecipesError(f"{failed_count} of {len(result.rows)} cells failed.")
