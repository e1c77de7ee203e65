"""Test accuracy of the default recipe and of a refitted linear probe on the same frozen backbone and pixels.

usage: python benchmarks/against_probe.py OUT TABLE... [--few-shot NAME...] [--seeds 3]

Each table has the columns path, label and split. Both sides train on its training and validation images. The tables
named in --few-shot are also measured with 5 and 20 training images a class, drawn again for each seed. OUT stores the
measurements, so the same command resumes. It needs scikit-learn.
"""

import argparse
import gc
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
from against_expert import write_table
from peers.refitted_probe import score_refitted_probe

import kerasrecipes
from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.system.environment import tune_process
from kerasrecipes.system.progress import suppress_progress
from kerasrecipes.training.recipe_loader import load_recipe, open_data

FEW_SHOT_COUNTS = 5, 20


def read_class_tokens(table, paths):
    """Return the backbone's class tokens from the training cache, which `Run.embed` would compute again."""
    from kerasrecipes.training.session import TrainingSession

    recipe, dataset = open_data(load_recipe(table))
    with use_keras_defaults(), TrainingSession(recipe, dataset) as session:
        read = session.features.open_rows(session.plan.final_cut, dataset.examples)
        by_path = {item.path: read(np.array([i]))[0, -1, 0].copy() for i, item in enumerate(dataset.examples)}
    return np.array([by_path[path] for path in paths], np.float32)


def measure_accuracies(source, max_train_count, seed, directory):
    """Return the test accuracy of the probe and of the default recipe."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    write_table(source, table := directory / "table.csv", max_train_count, seed)
    paths, labels, splits = map(np.array, zip(*(row.values() for row in read_csv(table)), strict=True))
    merged_splits = np.where(splits == "test", "test", "train")
    write_csv(table, ("path", "label", "split"), zip(paths, labels, merged_splits, strict=True))
    with suppress_progress():
        run = kerasrecipes.run(table, {"seed": seed}, out=directory / "run")
        class_tokens = read_class_tokens(table, paths)
    return {"probe": score_refitted_probe(class_tokens, labels, splits), "default": run.result.test.accuracy}


def print_table(log):
    print("| data | refitted probe | default | its seeds | error ratio |\n|---|---|---|---|---|")
    ratios = {}
    for name, trials in log.items():
        probe, default = ([100 * trial[side] for trial in trials] for side in ("probe", "default"))
        ratios[name] = (100 - statistics.mean(default)) / (100 - statistics.mean(probe))
        means = " | ".join(f"{statistics.mean(values):.1f}" for values in (probe, default))
        print(f"| {name} | {means} | {', '.join(f'{value:.1f}' for value in default)} | {ratios[name]:.2f} |")
    for title, is_few_shot in (("whole sets", False), ("few-image cells", True)):
        if values := [ratio for name, ratio in ratios.items() if name.endswith("a class") == is_few_shot]:
            print(f"Geometric mean over {len(values)} {title}: {statistics.geometric_mean(values):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--few-shot", nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()
    tune_process()
    log_path = options.out / "accuracies.json"
    log = json.loads(log_path.read_text()) if log_path.exists() else {}
    for source in options.tables:
        for count in (None, *(FEW_SHOT_COUNTS if source.stem in options.few_shot else ())):
            name = f"{source.stem}, {count} a class" if count else source.stem
            for seed in range(len(log.get(name, ())), options.seeds):
                log.setdefault(name, []).append(measure_accuracies(source, count, seed, options.out.resolve() / "work"))
                log_path.write_text(json.dumps(log))
                gc.collect()
    print_table(log)


if __name__ == "__main__":
    main()
