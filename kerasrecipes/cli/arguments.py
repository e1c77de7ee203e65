"""Arguments that several commands share."""

from pathlib import Path

import click

from kerasrecipes.system.user_modules import import_module

PATH = click.Path(path_type=Path)

overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
out = click.option("--out", type=PATH, metavar="DIR", help="Where to write.  [default: runs/NAME]")
tracker = click.option("--tracker", type=click.Choice(["mlflow"]), help="Log parameters, curves, metrics and files.")
cache = click.option("--cache/--no-cache", default=True, help="Whether to cache the images' features.")


def _import_modules(context: click.Context, parameter: click.Parameter, modules: tuple[str, ...]) -> None:
    for module in () if context.resilient_parsing else modules:  # shell completion imports nothing
        import_module(module)


imports = click.option(
    "--import",
    multiple=True,
    metavar="MODULE",
    expose_value=False,
    callback=_import_modules,
    help="First import this module or .py file, which registers a backbone, layer, loss or metric. Repeatable.",
)
