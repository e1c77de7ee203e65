"""The command line: one module per command, each a thin wrapper around a public function."""

import importlib
import pkgutil

import click

from kerasrecipes.cli import arguments
from kerasrecipes.cli.exits import CommandGroup


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kerasrecipes")
def main() -> None:
    """From labelled images to a Keras classifier with a short YAML recipe.

    Try: kerasrecipes run quickstart
    """


for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    if command := getattr(importlib.import_module(module.name), "command", None):
        main.add_command(arguments.imports(command))
