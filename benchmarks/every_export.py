"""Export every built-in backbone and a model of layers to every format, and print the maximum difference from Keras.

usage: python benchmarks/every_export.py LABELS.csv [BACKBONE...] [--random NAME...]

Each model gets a few epochs on 20 photos at its own size. `--random` names backbones whose weights are unavailable.
"""

import argparse
import tempfile
from pathlib import Path

import kerasrecipes
from kerasrecipes.commands.export.command import FORMATS
from kerasrecipes.models.backbones.catalog import BUILT_IN


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("models", nargs="*", default=[*BUILT_IN, "quickstart"])
    parser.add_argument("--random", nargs="+", default=[])
    options = parser.parse_args()
    print(f"| model | {' | '.join(FORMATS)} |\n" + "|---" * (len(FORMATS) + 1) + "|")
    for name in options.models:
        recipe = {"data": {"table": options.table, "limit": {"train": 20, "validation": 10, "test": 5}}}
        if name in BUILT_IN:
            recipe["model"] = {"backbone": name, "weights": "random" if name in options.random else "pretrained"}
            recipe["phases"] = {"head": {"unfreeze": "none", "epochs": 10, "learning_rate": 1e-3}}
        else:
            recipe["extends"] = name
        with tempfile.TemporaryDirectory() as directory:
            run = kerasrecipes.run(recipe, out=Path(directory, "run"))
            differences = [
                kerasrecipes.export(run, format_name, Path(directory, format_name)).difference
                for format_name in FORMATS
            ]
        print(f"| `{name}` | {' | '.join(f'{difference:.0e}' for difference in differences)} |", flush=True)


if __name__ == "__main__":
    main()
