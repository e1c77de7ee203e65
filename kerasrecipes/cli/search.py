from typing import Any

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.system.progress import escape_control_characters


@click.command("search")
@click.argument("recipe")
@arguments.overrides
@click.option("--out", type=arguments.PATH, metavar="DIR", help="Where to write.  [default: runs/NAME-search]")
@click.option("--workers", type=int, metavar="N", help="Trials at a time on this machine.  [default: 1]")
@click.option("--listen", metavar="HOST:PORT", help="Let other machines join, with the secret that this prints.")
@click.option("--join", metavar="HOST:PORT", help="Run trials for the search that listens there.")
@click.option("--secret", metavar="TEXT", help="The secret for --join.  [default: $KERASRECIPES_SECRET]")
@arguments.tracker
def command(recipe: str, overrides: tuple[str, ...], join: str | None, secret: str | None, **options: Any) -> None:
    """Search for better settings, and save the winner.

    The recipe's `search` section says what to try; without one, the head and the learning rate are searched. The
    recipe as written wins unless a trial beats it by more than noise. The same command again resumes, and a higher
    search.trials extends the search.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if join is not None:
        if options:
            raise click.UsageError(
                "--join starts one worker for a search, and takes no --out, --workers, --listen or --tracker."
            )
        trials = kerasrecipes.join_search(recipe, overrides, address=join, secret=secret)
        click.echo(f"Ran {len(trials)} of the search's trials.")
        return
    if secret is not None:
        raise click.UsageError("--secret requires --join. A search with --listen prints its own secret.")
    click.echo(escape_control_characters(repr(kerasrecipes.search(recipe, overrides, **options))))
