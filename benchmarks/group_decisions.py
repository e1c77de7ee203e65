"""Check a recall of 0.9 for patients on DeepDRiD, as referable (grade 2 or more) or not, over five split seeds.

usage: python benchmarks/group_decisions.py RETINA_TABLE OUT [KEY=VALUE...]

The baseline refers a patient if any image reaches the image threshold for the same recall. One test split has only
about 40 referable patients, so the target is checked on the totals. The exit status is 1 if a check fails.
"""

import sys
from pathlib import Path

import numpy as np

import kerasrecipes
from kerasrecipes.system.csv_io import format_table, read_csv

RECALL, SEED_COUNT, POSITIVE = 0.9, 5, "referable"
RELABEL = {"0_none": "healthy", "1_mild": "healthy", "*": POSITIVE}


def count_outcomes(run):
    """Return the test patients' counts: referable, other, and the true and false referrals under each rule."""
    images, patients = (
        [row for row in read_csv(run.folder / name) if row["split"] == "test"]
        for name in ("predictions.csv", "group_predictions.csv")
    )
    referable = {row["group"] for row in images if row["label"] == POSITIVE}
    counts = [len(referable), len(patients) - len(referable)]
    for rows in (patients, images):
        referred = {row["group"] for row in rows if row["predicted"] == POSITIVE}
        counts += [len(referred & referable), len(referred - referable)]
    return counts


def run_benchmark(table, output_directory, overrides):
    counts = []
    for seed in range(SEED_COUNT):
        recipe = {
            "data": {"table": table, "relabel": RELABEL, "split": {"pooled": True, "seed": seed}},
            "decision": {"positive": POSITIVE, "recall": RECALL, "level": "group"},
        }
        print(run := kerasrecipes.run(recipe, overrides, out=output_directory / f"seed-{seed}"), flush=True)
        counts.append(count_outcomes(run))
    totals = np.sum(counts, axis=0).tolist()
    header = "seed", "referable", "others", "pooled: found", "false referrals", "any image: found", "false referrals"
    print(format_table([header, *([str(name), *map(str, row)] for name, row in [*enumerate(counts), ("all", totals)])]))
    referable_count, _, true_referrals, false_referrals, _, baseline_false_referrals = totals
    return true_referrals >= RECALL * referable_count and false_referrals < baseline_false_referrals


if __name__ == "__main__":
    sys.exit(not run_benchmark(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
