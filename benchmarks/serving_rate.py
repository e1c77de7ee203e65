"""Compare `serve` with `predict`: their predictions, their throughput, and the server's memory.

    python benchmarks/serving_rate.py RUN DIRECTORY

Neither rate counts starting up, and `predict` runs without the cache. The clients share the machine with the server.
"""

import http.client
import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import psutil

import kerasrecipes
from kerasrecipes.system.environment import tune_process

REQUEST_COUNT, CLIENT_COUNT, REPEAT_COUNT = 1000, 16, 2


def post_images(address, paths):
    connection = http.client.HTTPConnection(address)
    for path in paths:
        connection.request("POST", f"/predict?{urlencode({'name': path})}&probabilities", Path(path).read_bytes())
        yield json.load(connection.getresponse())
    connection.close()


def request_predictions(address, paths):
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        responses = list(
            pool.map(lambda start: list(post_images(address, paths[start::CLIENT_COUNT])), range(CLIENT_COUNT))
        )
    return [responses[index % CLIENT_COUNT][index // CLIENT_COUNT] for index in range(len(paths))]


def time_job(job, process):
    """Return the result of `job`, its images per second, and the CPU milliseconds of `process` per image."""
    start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
    predictions = job()
    return (
        predictions,
        REQUEST_COUNT / (time.perf_counter() - start),
        1000 * (sum(process.cpu_times()[:2]) - cpu_start) / REQUEST_COUNT,
    )


def main(run_directory, image_directory):
    tune_process()
    run = kerasrecipes.load(run_directory)
    paths = list(
        itertools.islice(
            itertools.cycle(example.path for example in run.create_examples(image_directory)), REQUEST_COUNT
        )
    )
    run.predict(paths[:32], cache=False)
    command = [sys.executable, "-m", "kerasrecipes", "serve", run_directory, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address, process = server.stderr.readline().split("http://")[1].strip(), psutil.Process(server.pid)
            request_predictions(address, paths[:64])
            print(f"server after 64 requests: {process.memory_info().rss / 1e6:.0f} MB")
            for _ in range(REPEAT_COUNT):
                expected, rate, cpu_ms = time_job(lambda: run.predict(paths, cache=False), psutil.Process())
                predictions, serve_rate, serve_cpu_ms = time_job(lambda: request_predictions(address, paths), process)
                match_count = sum(
                    prediction.to_record(1, True) == response
                    for prediction, response in zip(expected, predictions, strict=True)
                )
                print(
                    f"predict {rate:.0f}/s ({cpu_ms:.1f} ms of CPU each), "
                    f"serve {serve_rate:.0f}/s ({serve_cpu_ms:.1f} ms): {serve_rate / rate:.0%}; "
                    f"{match_count} of {REQUEST_COUNT} identical; {process.memory_info().rss / 1e6:.0f} MB"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
