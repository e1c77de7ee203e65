"""Compare exports with their run in `predict` and `serve`: labels, and CPU time for each image.

    python benchmarks/export_rate.py DIRECTORY RUN EXPORT...

Starting up is not counted, and the run does not use the feature cache. Each time is the minimum of the repeats.
"""

import subprocess
import sys
from functools import partial

import psutil
from serving_rate import request_predictions

import kerasrecipes
from kerasrecipes.system.environment import tune_process

REPEAT_COUNT, WARM_UP_COUNT = 2, 32


def measure_job(job, paths, process):
    """Return the labels that `job` gives for `paths`, and the CPU milliseconds of `process` for each image."""
    job(paths[:WARM_UP_COUNT])
    durations = []
    for _ in range(REPEAT_COUNT):
        start = sum(process.cpu_times()[:2])
        records = job(paths)
        durations.append(sum(process.cpu_times()[:2]) - start)
    return [record["label"] for record in records], 1000 * min(durations) / len(paths)


def predict_records(predictor, paths):
    return [prediction.to_record() for prediction in predictor.predict(paths, cache=False)]


def measure_model(model_path, paths):
    results = {"predict": measure_job(partial(predict_records, kerasrecipes.load(model_path)), paths, psutil.Process())}
    command = [sys.executable, "-m", "kerasrecipes", "serve", model_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = server.stderr.readline().split("http://")[1].strip()
            results["serve"] = measure_job(partial(request_predictions, address), paths, psutil.Process(server.pid))
        finally:
            server.terminate()
    return results


def main(image_directory, run_directory, *export_paths):
    tune_process()
    paths = [example.path for example in kerasrecipes.load(run_directory).create_examples(image_directory)]
    baseline = measure_model(run_directory, paths)
    for path in export_paths:
        for command, (labels, cpu_ms) in measure_model(path, paths).items():
            run_labels, run_cpu_ms = baseline[command]
            match_count = sum(actual == expected for actual, expected in zip(labels, run_labels, strict=True))
            print(
                f"{command} {path}: {cpu_ms:.1f} ms against {run_cpu_ms:.1f}, {run_cpu_ms / cpu_ms:.0%} of the run's "
                f"rate; {match_count} of {len(paths)} labels identical"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
