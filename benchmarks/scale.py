"""Time every command and its Python function on few and on many photos, each as a whole process.

Functions are timed at the smallest and the largest size.

usage: python benchmarks/scale.py PetImages [--sizes 100 5000]

The directory has one for each class. The model is a frozen mobilenet_v3_small at 64 pixels, so that the time
goes to kerasrecipes and not to the backbone. `init` has no file hashes and `run` no features; the others follow them.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

from side_by_side import KERASRECIPES_COMMAND, measure_process

RECIPE = {
    "data": {"folder": "../photos", "image_size": 64},
    "model": {"backbone": "mobilenet_v3_small"},
    "training": {"epochs": 10},
}
JOBS = {
    "init ../photos": "init('../photos')",
    "plan recipe.yaml": "plan('recipe.yaml')",
    "run recipe.yaml": "run('recipe.yaml')",
    "predict runs/recipe ../photos": "load('runs/recipe').predict('../photos')",
    "evaluate runs/recipe ../photos": "evaluate('runs/recipe', '../photos')",
    "audit recipe.yaml": "audit('recipe.yaml')",
    "search recipe.yaml search.trials=2": "search('recipe.yaml', {'search.trials': 2})",
    "compare runs/recipe runs/recipe-search/best": "compare('runs/recipe', 'runs/recipe-search/best')",
    "suggest runs/recipe ../new": "suggest('runs/recipe', '../new')",
    "benchmark suite.yaml": "benchmark('suite.yaml')",
    "export runs/recipe --format litert": "export('runs/recipe', 'litert')",
    "cache clear": "clear_cache()",
}


def link_photos(source, target, count, *, reverse=False):
    class_directories = [directory for directory in sorted(source.iterdir()) if directory.is_dir()]
    for directory in class_directories:
        (target / directory.name).mkdir(parents=True)
        for photo in sorted(directory.iterdir(), reverse=reverse)[: count // len(class_directories)]:
            (target / directory.name / photo.name).symlink_to(photo)


def time_jobs(directory, commands):
    directory.mkdir()
    with chdir(directory):
        Path("recipe.yaml").write_text(json.dumps(RECIPE))
        Path("suite.yaml").write_text(json.dumps({"seeds": [1], "runs": [{"recipe": "recipe.yaml"}]}))
        for job, command in zip(JOBS, commands, strict=True):
            yield (
                job.split()[0],
                measure_process(command, os.environ | {"KERASRECIPES_CACHE": str(directory / "cache")})[0],
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 5000])
    options = parser.parse_args()
    commands_by_interface = {
        "command": [[*KERASRECIPES_COMMAND, *job.split()] for job in JOBS],
        "function": [[sys.executable, "-c", f"import kerasrecipes; kerasrecipes.{call}"] for call in JOBS.values()],
    }
    usages = defaultdict(lambda: defaultdict(list))
    for size in options.sizes:
        work_directory = Path(tempfile.mkdtemp())
        link_photos(options.photos.resolve(), work_directory / "photos", size)
        link_photos(options.photos.resolve(), work_directory / "new", size, reverse=True)
        for interface, commands in commands_by_interface.items():
            if interface == "function" and size not in (min(options.sizes), max(options.sizes)):
                continue
            for name, usage in list(time_jobs(work_directory / interface, commands)):
                usages[name][size].append(usage)
        shutil.rmtree(work_directory)
    print(f"| | {' | '.join(f'{size:,}' for size in options.sizes)} | peak MB |")
    print("|---" * (len(options.sizes) + 2) + "|")
    for name, by_size in usages.items():
        cells = (" / ".join(f"{usage['seconds']:.1f}" for usage in pair) for pair in by_size.values())
        peak_megabytes = max(usage["megabytes"] for pair in by_size.values() for usage in pair)
        print(f"| `{name}` | {' | '.join(cells)} | {peak_megabytes:,.0f} |")


if __name__ == "__main__":
    main()
