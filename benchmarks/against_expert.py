"""Test accuracy of the default recipe, `fast` and `accurate` beside the expert's script, on tables with fixed splits.

usage: python benchmarks/against_expert.py OUT TABLE... --peer-python PYTHON [--columns NAME...] [--seeds 3]

Each table has the columns path, label and split. PYTHON is an environment with torch, transformers and scikit-learn.
OUT stores the measurements, so the same command resumes, and the printed table covers all that OUT holds.
"""

import argparse
import csv
import json
import os
import random
import shutil
import statistics
from collections import defaultdict
from pathlib import Path

from side_by_side import KERASRECIPES_COMMAND, PEER_DIRECTORY, measure_process

RECIPES = {"default": {}, "fast": {"extends": "fast"}, "accurate": {"extends": "accurate"}}
FEW_SHOT_COUNTS = {f"{method}, {count} a class": count for count in (5, 20) for method in ("expert", "default")}
COLUMNS = ["expert", *RECIPES, *FEW_SHOT_COUNTS]


def write_table(source, target, max_train_count, seed):
    """Copy `source` with absolute paths. A class keeps `max_train_count` training rows, and a fifth for validation."""
    groups = defaultdict(list)
    with source.open(newline="") as file:
        for row in csv.DictReader(file):
            groups[row["label"], row["split"]].append(source.resolve().parent / row["path"])
    limits = {"train": max_train_count, "validation": max_train_count // 5} if max_train_count else {}
    with target.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for (label, split), paths in groups.items():
            sampled_paths = (
                random.Random(seed).sample(paths, min(limits[split], len(paths))) if split in limits else paths
            )
            writer.writerows([path, label, split] for path in sampled_paths)


def run_trial(options, source, column, seed):
    """Return the accuracy and CPU seconds of one run. A recipe's first seed starts with an empty feature cache."""
    directory, method = options.out.resolve() / source.stem, column.partition(",")[0]
    directory.mkdir(exist_ok=True)
    write_table(source, table := directory / f"{method}.csv", FEW_SHOT_COUNTS.get(column), seed)
    if method == "expert":
        script = [
            options.peer_python,
            PEER_DIRECTORY / "expert.py",
            table,
            "facebook/dinov2-small",
            224,
            directory / "expert.npz",
        ]
        usage, output = measure_process(script, os.environ)
        return usage | json.loads(output.splitlines()[-1])
    (directory / "recipe.yaml").write_text(json.dumps(RECIPES[method] | {"seed": seed, "data": {"table": str(table)}}))
    shutil.rmtree(directory / "run", ignore_errors=True)
    command = [*KERASRECIPES_COMMAND, "run", directory / "recipe.yaml", "--out", directory / "run"]
    usage, _ = measure_process(command, os.environ | {"KERASRECIPES_CACHE": str(directory / "cache")})
    test = json.loads((directory / "run/result.json").read_text())["test"]
    return usage | {"accuracy": test["accuracy"], "balanced_accuracy": test["balanced_accuracy"]}


def print_table(records):
    columns = [column for column in COLUMNS if any(column in row for row in records.values())]
    errors = {
        name: {column: 1 - statistics.mean(trial["accuracy"] for trial in trials) for column, trials in row.items()}
        for name, row in records.items()
    }

    def format_error_ratio(column):
        peer = column.replace(column.partition(",")[0], "expert")
        ratios = [row[column] / row[peer] for row in errors.values() if row.get(column) and row.get(peer)]
        return f"{statistics.geometric_mean(ratios):.2f} ({len(ratios)})" if ratios and peer != column else ""

    print(f"| data | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    for name, row in errors.items():
        print(f"| {name} | {' | '.join(f'{100 - 100 * row[key]:.1f}' if key in row else '' for key in columns)} |")
    print(f"| errors over the expert's, geometric mean (sets) | {' | '.join(map(format_error_ratio, columns))} |\n")
    for name, row in records.items():
        costs = (f"{key} {row[key][0]['cpu_seconds']:.0f}" for key in ("expert", *RECIPES) if key in row)
        print(f"Processor seconds on {name}: {', '.join(costs)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--columns", nargs="+", default=COLUMNS, choices=COLUMNS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()
    options.out.mkdir(exist_ok=True)
    for source in options.tables:
        for column in options.columns:
            log_path = options.out / f"{source.stem}={column}.json"
            trials = json.loads(log_path.read_text()) if log_path.exists() else []
            for seed in range(len(trials), 1 if column == "expert" else options.seeds):  # the script is deterministic
                trials.append(run_trial(options, source, column, seed))
                log_path.write_text(json.dumps(trials))
    records = defaultdict(dict)
    for log_path in sorted(options.out.glob("*=*.json")):
        name, _, column = log_path.stem.rpartition("=")
        records[name][column] = json.loads(log_path.read_text())
    print_table(records)


if __name__ == "__main__":
    main()
