"""Several devices, several workers, and JAX. Most of these tests need a subprocess."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from run_helpers import assert_same_weights, read_history

import kerasrecipes
from kerasrecipes import backends
from kerasrecipes.system import hardware
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.training import data_loader

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# By default, so small a model is not distributed.
RUN_SCRIPT = """
import os, signal, sys
from kerasrecipes.backends.defaults import import_keras
keras = import_keras()
if devices := int(os.environ.get("DEVICES", 0)):
    import tensorflow as tf
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * devices)
import contextlib, pytest, run_helpers, kerasrecipes, small_resnet
from kerasrecipes.training import callbacks, distribution
distribution.MIN_MACS_FOR_DISTRIBUTION = int(os.environ.get("MIN_MACS", 10**5))
callbacks.SAVE_INTERVAL_SECONDS = 0
small_resnet.install(pytest.MonkeyPatch())

class Monitor(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        if os.environ.get("KILL_AT") == f"{self.model.name} {epoch}":
            os.kill(os.getpid(), signal.SIGKILL)
        print(self.model.name, epoch, getattr(self.model, "replicas", 1), flush=True)

for name in sys.argv[2:]:
    out = f"{sys.argv[1]}/{name}"
    if name.startswith("resumed"):
        with contextlib.suppress(KeyboardInterrupt):
            kerasrecipes.run(f"{name}.yaml", out=out, callbacks=[Monitor(), run_helpers.Interrupt(1)])
    kerasrecipes.run(f"{name}.yaml", out=out, callbacks=[Monitor()])
"""
# Workers listen on every interface, so they run where there is only loopback.
TWO_WORKERS_SCRIPT = """
import fcntl, json, os, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # brings it up
workers = []
for index in range(2):
    job = {"cluster": {"worker": ["127.0.0.1:23451", "127.0.0.1:23452"]}, "task": {"type": "worker", "index": index}}
    settings = {"TF_CONFIG": json.dumps(job), "KERASRECIPES_CACHE": f"cache{index}", "KILL_AT": sys.argv[1] * index}
    with open(f"worker{index}.log", "w") as log:
        command = [sys.executable, "run.py", f"worker{index}", "recipe"]
        workers.append(subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log))
try:
    print([worker.wait(200) for worker in workers])
finally:
    for worker in workers:
        worker.kill()
"""
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]


def create_two_phase_recipe(resnet, **optimizer):
    """Batches of 5 and 4 images, dropout, class weights and two learning rates."""
    top = {"unfreeze": "5%", "epochs": 3, "learning_rate": 0.1, "backbone_learning_rate": 0.03}
    optimizer = {"name": "sgd", "momentum": 0.5} | optimizer
    return resnet | {
        "model": resnet["model"] | {"head": {"pooling": "average", "standardize": False}},
        "training": {"batch_size": 5, "optimizer": optimizer, "class_weights": "balanced"},
        "phases": {"head": {"epochs": 1, "learning_rate": 0.2}, "top": top},
    }


def run_on_one_device(name, recipe):
    Path(f"{name}.yaml").write_text(json.dumps(recipe, default=str))
    Path("run.py").write_text(f"import sys; sys.path.append({str(Path(__file__).parent)!r}){RUN_SCRIPT}")
    run = kerasrecipes.run(f"{name}.yaml", out=f"single/{name}")
    assert run.result.kept_phase == run.result.phases[-1].name
    return run


def run_python(*arguments, **environment):
    process = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.mark.slow
def test_two_devices_give_the_weights_of_one(resnet, scratch, photos):
    """One process for all the cases, as starting it takes longer than any of them."""
    for recipe in (resnet, scratch):
        recipe["data"]["split"] = {"validation": 0, "test": 0}  # so that the last epoch is the one that is kept
    sgd = {"epochs": 2, "learning_rate": 0.01, "batch_size": 5, "optimizer": {"name": "sgd", "global_clipnorm": 1}}
    sampling = resnet | {"model": resnet["model"] | {"head": {"pooling": "attention", "tokens": 2}}, "training": sgd}
    write_csv(Path("numbers.csv"), ("path", "label"), [(path, len(path.parent.name)) for path in photos.glob("*/*")])
    regression_data = {"table": "numbers.csv", "task": "regression", "image_size": 8, "split": scratch["data"]["split"]}
    float16_training = sgd | {"precision": "float16", "learning_rate": 0.1, "optimizer": {"name": "sgd"}}
    recipes = {
        "clipped": create_two_phase_recipe(resnet, global_clipnorm=0.3),
        "accumulated": create_two_phase_recipe(resnet, gradient_accumulation_steps=2),
        "resumed_attention": sampling,
        "ensemble": sampling | {"training": sgd | {"optimizer": {"name": "adam", "epsilon": 0.01}}},
        "regression_with_batch_norm": scratch | {"data": regression_data, "training": sgd | {"batch_size": 6}},
        "float16": scratch | {"model": {"layers": ["Flatten", {"Dense": {"units": 4}}]}, "training": float16_training},
    }
    reference_runs = {name: run_on_one_device(name, recipe) for name, recipe in recipes.items()}
    assert reference_runs["ensemble"].result.cross_validation
    stdout = run_python("run.py", "two", *recipes, DEVICES="2", MIN_MACS="0", KERASRECIPES_CACHE="cold")
    assert [line.split()[-1] for line in stdout.splitlines()] == ["2"] * 16
    for name, reference_run in reference_runs.items():
        distributed_run, tolerance = kerasrecipes.load(f"two/{name}"), 2e-3 if name == "float16" else 1e-5
        assert_same_weights(reference_run, distributed_run, tolerance)
        losses = [[float(row["loss"]) for row in read_history(run)] for run in (reference_run, distributed_run)]
        assert losses[0] == pytest.approx(losses[1], rel=10 * tolerance), name


@pytest.mark.slow
def test_two_workers_give_the_weights_of_one_after_one_is_killed(resnet):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    recipe = create_two_phase_recipe(resnet)
    recipe["training"]["monitor"] = "loss"
    reference_run = run_on_one_device("recipe", recipe)

    def run_workers(kill_at):
        process = subprocess.run(
            [*UNSHARE_COMMAND, sys.executable, "-c", TWO_WORKERS_SCRIPT, kill_at], capture_output=True, text=True
        )
        return process.stdout.strip(), Path("worker0.log").read_text() + Path("worker1.log").read_text()[-2000:]

    exit_codes, log = run_workers("phase_2 2")
    assert exit_codes == "[1, -9]" and "Lost contact with another worker" in log, log
    exit_codes, log = run_workers("")
    assert exit_codes == "[0, 0]" and "Resuming phase top after epoch 2" in log and "phase_2 2 2" in log, log
    assert not Path("worker1").exists()
    distributed_run = kerasrecipes.load("worker0/recipe")
    assert_same_weights(reference_run, distributed_run, 1e-5)
    assert distributed_run.result.hardware["workers"] == 2 and len(read_history(distributed_run)) == 4


def test_several_threads_give_the_batches_that_one_does(resnet, monkeypatch):
    recipe = resnet | {"augment": {"rotation": 20}, "phases": {"top": {"unfreeze": "5%", "learning_rate": 1e-3}}}
    recipe["training"] = {"epochs": 3, "batch_size": 4}
    recipe["data"]["split"] = {"validation": 0}
    reference_run, threads, build_batch = (
        kerasrecipes.run(recipe, out="one"),
        set(),
        data_loader.DataLoader._build_batch,
    )

    def build_batch_with_delay(self, index):
        threads.add(threading.current_thread().name)
        time.sleep(0.02 * (index % 3 == 0))  # so that later batches are ready first
        return build_batch(self, index)

    monkeypatch.setattr(data_loader, "has_gpu", lambda: True)
    monkeypatch.setattr(data_loader, "get_core_count", lambda: 4)
    monkeypatch.setattr(data_loader.DataLoader, "_build_batch", build_batch_with_delay)
    assert_same_weights(reference_run, kerasrecipes.run(recipe, out="several"))
    assert len(threads) > 1


@pytest.mark.parametrize(
    ("has_driver", "visible_devices", "has_gpu", "expects_warning"),
    [(True, "0", False, True), (True, "0", True, False), (True, "-1", False, False), (False, "0", False, False)],
)
def test_undetected_gpu_is_reported_unless_hidden(monkeypatch, has_driver, visible_devices, has_gpu, expects_warning):
    monkeypatch.setattr(shutil, "which", lambda name: name if has_driver and name == "nvidia-smi" else None)
    monkeypatch.setattr(hardware, "has_gpu", lambda: has_gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert ("`gpu` extra" in (backends.describe_unused_gpu() or "")) == expects_warning


def test_run_reports_an_unused_gpu(scratch, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(hardware, "has_gpu", lambda: False)
    kerasrecipes.run(scratch)
    assert "Keras finds no GPU" in capsys.readouterr().err


def test_search_rejects_a_cluster(scratch, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}))
    with pytest.raises(kerasrecipes.InputError, match="only `run` can use them"):
        kerasrecipes.search(scratch)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "table"])
def test_jax_run_and_predictions_match_tensorflow(resnet, photos, source):
    recipe = resnet | {"phases": {"head": {}, "top": {"unfreeze": "5%", "backbone_learning_rate": 1e-6, "mixup": 0.2}}}
    recipe |= {"model": {"backbone": "resnet18"}, "training": {"epochs": 2, "batch_size": 8}}
    if source == "table":
        rows = (f"{path},{path.parent.name}" for path in sorted(photos.glob("*/*")))
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))
        recipe = {
            "data": {"table": "labels.csv", "image_size": 8},
            "model": {"layers": ["Flatten", "BatchNormalization"]},
        }
        recipe["training"] = {"learning_rate": 0.01, "weight_averaging": 0.5}
    Path("recipe.yaml").write_text(json.dumps(recipe, default=str))
    run_python("-m", "kerasrecipes", "run", "recipe.yaml", "--out", "run", KERAS_BACKEND="jax")
    Path("printed.csv").write_text(run_python("-m", "kerasrecipes", "predict", "run", photos, KERAS_BACKEND="jax"))
    run = kerasrecipes.load("run")
    assert "jax" in run.result.versions and run.result.test.accuracy > 0.8
    confidence = {prediction.path: prediction.confidence for prediction in run.predict(photos)}
    for row in (*read_csv(run.folder / "predictions.csv"), *read_csv(Path("printed.csv"))):
        assert float(row["confidence"]) == pytest.approx(confidence[row["path"]], abs=1e-4)


@pytest.mark.slow
def test_jax_matmul_precision_is_highest_during_a_call_and_restored_afterwards():
    script = """
import jax
from kerasrecipes.backends.defaults import use_keras_defaults
def uses_full_precision():
    return "HIGHEST" in str(jax.make_jaxpr(lambda x: x @ x)(jax.numpy.ones((2, 2))))
with use_keras_defaults():
    print(uses_full_precision())
print(uses_full_precision())
"""
    assert run_python("-c", script, KERAS_BACKEND="jax").split() == ["True", "False"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_both_backends_compile_with_the_flags_that_are_set_for_a_gpu(backend):
    """XLA ends the process if it does not know a flag."""
    script = """
import os
from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.system import environment
environment.has_nvidia_driver = lambda: True
environment.tune_process()
keras = import_keras()
model = keras.Sequential([keras.layers.Rescaling(2)])
model.compile(jit_compile=True)
print(os.environ["XLA_FLAGS"], model.predict_on_batch(keras.ops.ones((1, 1))).item())
"""
    stdout = run_python("-c", script, KERAS_BACKEND=backend, XLA_FLAGS=(user_flag := "--xla_gpu_autotune_level=2"))
    assert stdout.split() == [user_flag, "--xla_gpu_enable_triton_gemm=false", "2.0"]
