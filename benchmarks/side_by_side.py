"""Time kerasrecipes and its peers alternately on the same split, each as a whole process.

usage: python benchmarks/side_by_side.py TABLE --peer-python PYTHON [CASE...] [--repeats 3] [--share 1] [--log FILE]

TABLE has the columns path, label and split. PYTHON is an environment with torch, torchvision, timm, transformers,
scikit-learn and, for that case, fastai. Weights and data sets have to be on disk already.
Each of our runs starts from an empty cache directory.
"""

import argparse
import csv
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

PEER_DIRECTORY = Path(__file__).parent / "peers"
KERASRECIPES_COMMAND = [sys.executable, "-m", "kerasrecipes"]
ORIGINAL_ENVIRONMENT = dict(
    os.environ
)  # importing kerasrecipes, below, changes settings that the peers must not inherit


def measure_process(command, environment):
    """Run `command`, and return its wall seconds, CPU seconds and peak megabytes, and its standard output."""
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    seconds = {"seconds": time.perf_counter() - start_time, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return seconds | {"megabytes": usage.ru_maxrss / 1000}, output


@dataclass
class Benchmark:
    options: argparse.Namespace
    directory: Path

    def write_table(self):
        """Write a table with the fraction `--share` of each class in each split, and return its path."""
        groups = defaultdict(list)
        with self.options.table.open(newline="") as file:
            for row in csv.DictReader(file):
                groups[row["label"], row["split"]].append(self.options.table.resolve().parent / row["path"])
        path = self.directory / "table.csv"
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "label", "split"])
            for key, images in groups.items():
                writer.writerows([image, *key] for image in images[: max(1, round(len(images) * self.options.share))])
        return str(path)

    def write_json(self, name, values):
        (self.directory / name).write_text(json.dumps(values))
        return self.directory / name

    def run_command(self, *arguments, cold=True):
        if cold:
            shutil.rmtree(self.directory / "cache", ignore_errors=True)
        return measure_process(
            [*KERASRECIPES_COMMAND, *arguments],
            ORIGINAL_ENVIRONMENT | {"KERASRECIPES_CACHE": str(self.directory / "cache")},
        )

    def run_recipe(self, recipe, *, cold=True):
        shutil.rmtree(output_directory := self.directory / "run", ignore_errors=True)
        usage, _ = self.run_command("run", self.write_json("recipe.yaml", recipe), "--out", output_directory, cold=cold)
        result = json.loads((output_directory / "result.json").read_text())
        return usage | {"accuracy": result["test"]["accuracy"], "images": sum(result["counts"].values())}

    def run_peer(self, script, *arguments, python=None):
        usage, output = measure_process(
            [python or self.options.peer_python, PEER_DIRECTORY / script, *arguments], ORIGINAL_ENVIRONMENT
        )
        result = json.loads(output.splitlines()[-1])
        return usage | result | {"seconds": usage["seconds"] + result.get("extrapolated", 0)}

    def alternate(self, ours, peer):
        """Yield (ours, peer) measurements. The order alternates, so that drift in CPU speed favours neither."""
        for repeat in range(self.options.repeats):
            yield (peer(), ours())[::-1] if repeat % 2 else (ours(), peer())


def time_default(benchmark):
    """Time the default recipe and `fast` against the same runs of the expert's script."""
    recipe = {"data": {"table": (table := benchmark.write_table())}}
    expert = partial(benchmark.run_peer, "expert.py", table, "facebook/dinov2-small", 224)
    for ours, peer in benchmark.alternate(partial(benchmark.run_recipe, recipe), expert):
        yield "the default recipe", "expert script", ours, peer
        yield "`extends: fast`", "expert script", benchmark.run_recipe(recipe | {"extends": "fast"}), peer


def time_frozen(benchmark, backbone, hub_name, size=224):
    recipe = {
        "data": {"table": (table := benchmark.write_table()), "image_size": size},
        "model": {"backbone": backbone},
    }
    for pair in benchmark.alternate(
        partial(benchmark.run_recipe, recipe), partial(benchmark.run_peer, "expert.py", table, hub_name, size)
    ):
        yield f"frozen {backbone}", "expert script", *pair


def time_expert_fine_tuning(benchmark, size):
    """Time `unfreeze: all` with its defaults against the expert's script. Both use a GPU if there is one."""
    recipe = {
        "data": {"table": (table := benchmark.write_table()), "image_size": size},
        "phases": {"tune": {"unfreeze": "all"}},
    }
    peer = partial(benchmark.run_peer, "expert_fine_tune.py", table, "facebook/dinov2-small", size)
    for pair in benchmark.alternate(partial(benchmark.run_recipe, recipe), peer):
        yield f"`unfreeze: all`, {size} pixels", "expert fine-tuning script", *pair


def time_fastai(benchmark):
    recipe = {"extends": "fast", "data": {"table": (table := benchmark.write_table())}}
    peer = partial(benchmark.run_peer, "fastai_learner.py", table, "resnet18.a1_in1k", 224)
    for pair in benchmark.alternate(partial(benchmark.run_recipe, recipe), peer):
        yield "`extends: fast`", "fastai `fine_tune(3)`, resnet18", *pair


def time_search(benchmark, options=()):
    recipe = {"data": {"table": benchmark.write_table()}}

    def run_search():
        shutil.rmtree(output_directory := benchmark.directory / "search", ignore_errors=True)
        return benchmark.run_command(
            "search",
            benchmark.write_json("recipe.yaml", recipe),
            "search.trials=50",
            *options,
            "--out",
            output_directory,
        )[0]

    for ours, single_run in benchmark.alternate(run_search, partial(benchmark.run_recipe, recipe)):
        yield (
            " ".join(["50 search trials of the default", *options]),
            "one run",
            ours | {"images": single_run["images"]},
            single_run,
        )


def time_one_photo(benchmark):
    benchmark.run_recipe({"data": {"table": (table := benchmark.write_table()), "limit": 100}})
    photo = Path(table).read_text().splitlines()[1].split(",")[0]
    ours = partial(benchmark.run_command, "predict", benchmark.directory / "run", photo)
    for (usage, _), (peer, _) in benchmark.alternate(
        ours, partial(measure_process, [sys.executable, "-c", "import keras"], ORIGINAL_ENVIRONMENT)
    ):
        yield "`predict`, one photo", "`import keras`", usage | {"images": 1}, peer


def time_plain_keras(benchmark, title, recipe, *, extrapolate):
    """Time `recipe` against plain Keras, which gets the same untrained model and trainable layers."""
    import kerasrecipes

    built = kerasrecipes.build(recipe)
    phase = built.plan.phases[-1]  # an added head phase precedes it, and is timed too
    built.model.save(benchmark.directory / "untrained.keras")
    data = recipe["data"].get("table")
    if not data:
        arrays = {}
        for split in built.dataset.counts:
            images, targets = built.arrays(split)
            arrays |= {f"{split}_images": images, f"{split}_labels": targets.argmax(axis=1)}
        np.savez(data := str(benchmark.directory / "arrays.npz"), **arrays)
    epochs = phase.settings.epochs
    job = {
        "model": str(benchmark.directory / "untrained.keras"),
        "data": data,
        "images": built.dataset.counts["train"],
        "trained": [layer.name for layer in phase.layers],
        "learning_rate": phase.settings.learning_rate,
        "epochs": epochs,
        "epochs_run": min(benchmark.options.plain_epochs or epochs, epochs) if extrapolate else epochs,
    }
    peer = partial(benchmark.run_peer, "plain_keras.py", benchmark.write_json("job.json", job), python=sys.executable)
    for pair in benchmark.alternate(partial(benchmark.run_recipe, recipe), peer):
        yield title, "plain Keras", *pair


def time_fine_tuning(benchmark, backbone, size, unfreeze, epochs):
    learning_rate = 1e-3 if unfreeze == "none" else 1e-4
    recipe = {
        "data": {"table": benchmark.write_table(), "image_size": size},
        "extends": str(Path(__file__).resolve().parents[1] / "recipes/parts/plain_training.yaml"),
        "model": {"backbone": backbone, "head": {"pooling": "average"}},
        "phases": {"only": {"unfreeze": unfreeze, "epochs": epochs, "learning_rate": learning_rate}},
    }
    title = f"{epochs} epochs, {backbone}, `unfreeze: {unfreeze}`"
    return time_plain_keras(benchmark, title, recipe, extrapolate=unfreeze != "all")


def time_tutorial(benchmark, name):
    return time_plain_keras(benchmark, f"`{name}`", {"extends": name, "data": {}}, extrapolate=False)


def time_predict(benchmark):
    """Time 1,000 JPEGs: copies of 50 photos, enlarged to 4,000 by 3,000 pixels with added noise."""
    table = benchmark.write_table()
    benchmark.run_recipe({"data": {"table": table, "limit": 200}, "model": {"backbone": "resnet18"}})
    (photos := benchmark.directory / "photos").mkdir()
    with Path(table).open(newline="") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    count, contents = round(1000 * benchmark.options.share), []
    for path in paths[:: len(paths) // 50][:50]:
        enlarged = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (4000, 3000))) + noise
        Image.fromarray(enlarged.clip(0, 255).astype(np.uint8)).save(content := io.BytesIO(), "JPEG", quality=90)
        contents.append(content.getvalue())
    for index in range(count):
        (photos / f"{index:04}.jpg").write_bytes(contents[index % len(contents)])
    run = benchmark.directory / "run"
    classes = json.loads((run / "result.json").read_text())["classes"]
    plain = partial(benchmark.run_peer, "plain_predict.py", run / "model.keras", photos, python=sys.executable)
    for (ours, output), peer in benchmark.alternate(partial(benchmark.run_command, "predict", run, photos), plain):
        labels = [row["label"] for row in csv.DictReader(io.StringIO(output))]
        agreement = statistics.mean(
            classes[index] == label for index, label in zip(peer.pop("answers"), labels, strict=True)
        )
        print(f"The two give the same label for {agreement:.1%} of the photos.", file=sys.stderr)
        yield "`predict`, resnet18, 12 megapixels", "a plain Keras loop", ours | {"images": count}, peer


CASES = {
    "default": time_default,
    "one_photo": time_one_photo,
    "search": time_search,
    "hyperband": partial(time_search, options=("search.tuner=hyperband", "--workers=2")),
    "fine_tune": partial(time_expert_fine_tuning, size=224),
    "fine_tune_112": partial(time_expert_fine_tuning, size=112),
    "fastai": time_fastai,
    "resnet18": partial(time_frozen, backbone="resnet18", hub_name="timm/resnet18.a1_in1k"),
    "mobilenet_v2": partial(time_frozen, backbone="mobilenet_v2", hub_name="timm/mobilenetv2_100.ra_in1k"),
    "vgg16": partial(time_frozen, backbone="vgg16", hub_name="timm/vgg16.tv_in1k", size=200),
    "dinov2_top": partial(time_fine_tuning, backbone="dinov2_small", size=224, unfreeze="block11", epochs=10),
    "vgg16_frozen": partial(time_fine_tuning, backbone="vgg16", size=200, unfreeze="none", epochs=30),
    "vgg16_top": partial(time_fine_tuning, backbone="vgg16", size=200, unfreeze="block5", epochs=10),
    "resnet18_top": partial(time_fine_tuning, backbone="resnet18", size=224, unfreeze="layer4", epochs=10),
    "resnet18_all": partial(time_fine_tuning, backbone="resnet18", size=224, unfreeze="all", epochs=3),
    "fashion_mnist": partial(time_tutorial, name="fashion_mnist_dense"),
    "cifar10": partial(time_tutorial, name="cifar10_cnn"),
    "predict": time_predict,
}


def print_table(records):
    print("| work | peer | images | seconds | ratio | its range | test % | peak MB |\n" + "|---" * 8 + "|")
    rows = defaultdict(list)
    for title, peer_name, ours, peer in records:
        rows[title, peer_name, f"{ours['images']:,}"].append((ours, peer))
    for names, pairs in rows.items():

        def format_medians(key, format_spec, factor=1, pairs=pairs):
            sides = ([run[key] for run in side if run.get(key) is not None] for side in zip(*pairs, strict=True))
            return " : ".join(format(factor * statistics.median(side), format_spec) if side else "-" for side in sides)

        ratios = [peer["seconds"] / ours["seconds"] for ours, peer in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(pairs)}" if len(pairs) > 1 else "one pair"
        seconds = format_medians("seconds", ",.1f") + "*" * ("extrapolated" in pairs[0][1])
        cells = (
            seconds,
            f"{statistics.median(ratios):.2f}",
            spread,
            format_medians("accuracy", ".1f", 100),
            format_medians("megabytes", ",.0f"),
        )
        print(f"| {' | '.join((*names, *cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="the fraction of each table's photos to use")
    parser.add_argument(
        "--plain-epochs", type=int, help="extrapolate frozen plain Keras from this many; * in the table"
    )
    parser.add_argument("--log", type=Path, help="stores the measurements, so that the table covers several calls")
    options = parser.parse_intermixed_args()
    records = json.loads(options.log.read_text()) if options.log and options.log.exists() else []
    for case in options.cases if options.repeats else ():
        with tempfile.TemporaryDirectory() as directory:
            for record in CASES[case](Benchmark(options, Path(directory))):
                records.append(record)
                if options.log:
                    options.log.write_text(json.dumps(records))
    print_table(records)


if __name__ == "__main__":
    main()
