"""Rounds of `suggest` against rounds of random picks, simulated on embeddings that are computed once.

    python benchmarks/labelling_rounds.py TABLE.csv [TABLE.csv ...] --split test

Each seed starts from 5 labels a class, and each of three rounds adds 5 for each class there is, from a pool of at most
600 training images. A logistic regression on standardized embeddings stands in for the run of each round.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kerasrecipes
from kerasrecipes.commands.suggest import select_indices
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.features.runtime import predict_images
from kerasrecipes.tasks.single_label import SingleLabelClassification

POOL_SIZE, HELD_OUT_COUNT, LABELS_PER_CLASS, ROUND_COUNT, SEED_COUNT, IMAGE_SIZE = 600, 250, 5, 3, 5, 112


def load_embeddings(table, directory):
    """Return each split's embeddings, as `Run.embed` computes them, and its labels."""
    if not (path := directory / f"{table.stem}.npz").exists():
        built = kerasrecipes.build(
            {"data": {"table": table, "image_size": IMAGE_SIZE}, "model": {"head": {"standardize": False}}}
        )
        from kerasrecipes.features.engines import open_engine
        from kerasrecipes.models.heads import get_named_outputs

        engine, arrays = open_engine(built.model.input, [get_named_outputs(built.model)["embedding"]], POOL_SIZE), {}
        for split, max_count in (("train", POOL_SIZE), ("validation", HELD_OUT_COUNT), ("test", HELD_OUT_COUNT)):
            rows = np.random.default_rng(0).permutation(built.dataset.counts[split])[:max_count]
            examples, image_format = built.dataset.split(split), get_image_format(built.recipe, built.dataset)
            arrays[split] = np.stack(list(predict_images(engine, [examples[row] for row in rows], image_format, split)))
            arrays[f"{split}_labels"] = built.dataset.labels(split)[rows]
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    return dict(np.load(path))


def simulate_rounds(arrays, split, seed, select):
    """Yield the accuracy at the start and after each round. `select` is a value of METHODS."""
    pool, labels, generator = arrays["train"], arrays["train_labels"], np.random.default_rng(seed)
    classes = np.unique(labels)
    labelled_rows = np.concatenate(
        [generator.permutation(np.flatnonzero(labels == label))[:LABELS_PER_CLASS] for label in classes]
    )
    for _ in range(ROUND_COUNT + 1):
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10)).fit(
            pool[labelled_rows], labels[labelled_rows]
        )
        yield 100 * model.score(arrays[split], arrays[f"{split}_labels"])
        unlabelled_rows = np.setdiff1d(np.arange(len(pool)), labelled_rows)
        uncertainties = SingleLabelClassification(classes).compute_uncertainties(
            model.predict_proba(pool[unlabelled_rows])
        )
        labelled_rows = np.concatenate(
            [
                labelled_rows,
                unlabelled_rows[
                    select(pool[unlabelled_rows], uncertainties, LABELS_PER_CLASS * len(classes), generator)
                ],
            ]
        )


METHODS = {
    "random": lambda vectors, uncertainties, count, generator: generator.permutation(len(vectors))[:count],
    "uncertainty alone": lambda vectors, uncertainties, count, generator: np.argsort(-uncertainties)[:count],
    "suggest": lambda vectors, uncertainties, count, generator: select_indices(vectors, uncertainties, count),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument(
        "--split", choices=("validation", "test"), default="validation", help="try changes on validation"
    )
    parser.add_argument("--embeddings", type=Path, default=Path("runs/labelling_rounds"), help="the cache directory")
    options = parser.parse_args()
    print("| data | picks | start | round 1 | round 2 | round 3 | seeds ahead of random |\n" + "|---" * 7 + "|")
    for table in options.tables:
        arrays, accuracies = load_embeddings(table, options.embeddings), {}
        for name, select in METHODS.items():
            accuracies[name] = np.array(
                [list(simulate_rounds(arrays, options.split, seed, select)) for seed in range(SEED_COUNT)]
            )
            win_count = (
                "" if name == "random" else f"{(accuracies[name] > accuracies['random'])[:, -1].sum()} of {SEED_COUNT}"
            )
            print(
                "|",
                " | ".join([table.stem, name, *(f"{mean:.1f}" for mean in accuracies[name].mean(axis=0)), win_count]),
                "|",
            )
