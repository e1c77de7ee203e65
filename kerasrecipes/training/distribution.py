"""Data-parallel training on several devices and machines with tf.distribute, equivalent to training on one device."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow import errors

from kerasrecipes.backends import get_backend
from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.features.extractor import FeatureRequest
from kerasrecipes.models.graph import copy_model, finalize_layers
from kerasrecipes.planner import PhasePlan
from kerasrecipes.storage.metrics import Score
from kerasrecipes.system.hardware import get_worker_count
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.checkpoint import Checkpoint, compute_checkpoint_names
from kerasrecipes.training.records import TrainingOutcome
from kerasrecipes.training.trainer import Trainer

MIN_MACS_FOR_DISTRIBUTION = 10**9  # per step; a head's step takes less time than an all-reduce
BYTES_PER_EXCHANGE = 32_000_000

_WORD = np.dtype(np.int64)  # collectives do not carry bytes


class MirroredTrainer(Trainer):
    """Shards each batch across the devices. The model's own optimizer then takes one step with the summed gradient.

    Keras would clip each device's gradient separately, check only the first for overflow, and fail to accumulate.
    """

    @property
    def strategy(self) -> Any:
        return _get_mirrored_strategy(tuple(get_backend().list_local_devices()))

    def is_distributed(self, phase: PhasePlan) -> bool:
        return phase.mac_count * phase.settings.batch_size > MIN_MACS_FOR_DISTRIBUTION

    def compile(self, phase: PhasePlan) -> keras.Model:
        model = super().compile(phase)
        if self.is_distributed(phase):
            with self.strategy.scope():
                replica = copy_model(model, _replicate_layer)
                replica.compile(optimizer=None, loss=model.loss, loss_weights=self.network.task.loss_weight)
            replica.input_spec = model.input_spec
            model.train_step = functools.partial(_train_step, model, replica, self.strategy)
            model.steps_per_execution, model.jit_compile = 1, False  # XLA can't compile the collectives
            model.replicas = self.strategy.num_replicas_in_sync
        return model


@functools.cache
def _get_mirrored_strategy(devices: tuple[str, ...]) -> Any:
    return tf.distribute.MirroredStrategy(list(devices))


def _train_step(model: keras.Model, replica: keras.Model, strategy: Any, batch: Any) -> dict[str, Any]:
    inputs, targets, weights = keras.utils.unpack_x_y_sample_weight(batch)
    batch_size, replica_count = tf.shape(inputs)[0], strategy.num_replicas_in_sync
    weights = tf.ones([batch_size]) if weights is None else weights
    shard_size, scale = -(-batch_size // replica_count), model.optimizer.scale_loss(1.0)

    def get_shard(context: Any) -> tuple[Any, ...]:
        """Return a replica's shard. Shards must be equal in size, so the batch is padded with zero-weight repeats."""
        rows = tf.range(shard_size) + context.replica_id_in_sync_group * shard_size
        shard_weights = tf.einsum(
            "r...,r->r...", tf.gather(weights, rows % batch_size), tf.cast(rows < batch_size, "float32")
        )
        shard_weights *= tf.cast(shard_size * replica_count / batch_size, "float32")  # Keras divides by the padded size
        return tf.gather(inputs, rows % batch_size), tf.gather(targets, rows % batch_size), shard_weights, scale

    def compute_gradients(inputs: Any, targets: Any, weights: Any, scale: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = replica(inputs, training=True)
            loss = replica.compute_loss(inputs, targets, outputs, weights)
            scaled_loss = loss * scale
        variables = [weight.value for weight in replica.trainable_weights]
        return outputs, [loss, *tape.gradient(scaled_loss, variables, unconnected_gradients="zero")]

    pairs = list(zip(model.variables, replica.variables, strict=True))
    for variable, replica_variable in pairs:
        replica_variable.value.assign(variable.value)
    finalize_layers(replica.layers)  # a resumed run gets its weights only after the replica is made
    with strategy.scope():
        shards = strategy.experimental_distribute_values_from_function(get_shard)
        outputs, replica_values = strategy.run(compute_gradients, shards)
        loss, *gradients = (strategy.reduce("sum", value, axis=None) for value in replica_values)
        outputs = strategy.gather(outputs, 0)[:batch_size]
    for variable, replica_variable in pairs:
        if not variable.trainable:
            variable.value.assign(replica_variable.value)
    model.optimizer.apply(gradients, model.trainable_weights)
    model.metrics[0].update_state(loss, sample_weight=batch_size)  # the first is the loss
    return model.compute_metrics(inputs, targets, outputs)


class _GlobalBatchDropout(keras.layers.Dropout):
    """All replicas have the same seed. Each draws the mask of the global batch, and uses its own rows."""

    def call(self, inputs: Any, training: bool = False) -> Any:
        replica = tf.distribute.get_replica_context()
        if not training or replica is None:
            return inputs
        row_count = tf.shape(inputs)[0]
        dropped = super().call(tf.concat([inputs] * replica.num_replicas_in_sync, axis=0), training)
        return tf.reshape(dropped[replica.replica_id_in_sync_group * row_count :][:row_count], tf.shape(inputs))


def _replicate_layer(layer: keras.Layer) -> keras.Layer:
    """Return a copy of `layer` that computes on a shard what `layer` computes on the global batch."""
    if type(layer) is keras.layers.Dropout:
        return _GlobalBatchDropout.from_config(layer.get_config())
    overrides = {"synchronized": True} if isinstance(layer, keras.layers.BatchNormalization) else {}
    return type(layer).from_config(layer.get_config() | overrides)


class Cluster:
    """The workers that TF_CONFIG lists. All of them must make the same calls in the same order."""

    def __init__(self) -> None:
        if not get_backend().supports_tensorflow_tools:
            raise InputError("TF_CONFIG lists several workers, which needs the TensorFlow backend.")
        self.size = get_worker_count()
        log_info(f"Waiting for all {self.size} workers of TF_CONFIG.")
        try:
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, KeyError) as error:
            raise InputError(f"TF_CONFIG: {error}") from None
        resolver = self.strategy.cluster_resolver
        self.rank = resolver.task_id + (resolver.task_type == "worker" and "chief" in resolver.cluster_spec().jobs)

    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        replicas_per_worker = self.strategy.num_replicas_in_sync // self.size

        def encode_message(replica: Any) -> tf.Tensor:
            payload = b"" if replica.replica_id_in_sync_group % replicas_per_worker else content
            padded = payload + bytes(-len(payload) % _WORD.itemsize)
            return tf.constant(np.append(len(payload), np.frombuffer(padded, _WORD)))

        encoded = self.strategy.experimental_distribute_values_from_function(encode_message)
        words = self.strategy.gather(encoded, 0).numpy()
        messages = []
        while len(words):
            end = 1 - (-words[0] // _WORD.itemsize)
            messages.append(words[1:end].tobytes()[: words[0]])
            words = words[end:]
        return messages[::replicas_per_worker]

    def all_gather[Json](self, value: Json) -> list[Json]:
        return list(map(json.loads, self.all_gather_bytes(json.dumps(value).encode())))

    def broadcast[Json](self, value: Json) -> Json:
        """Return the chief's `value`, for machine-dependent values that must be equal on all workers."""
        return self.all_gather(value)[0]

    def broadcast_file(self, path: Path) -> None:
        content = self.all_gather_bytes(path.read_bytes() if not self.rank and path.is_file() else b"")[0]
        if content and self.rank:
            path.write_bytes(content)


@functools.cache
def get_cluster() -> Cluster:
    """Return the process's cluster. TensorFlow lets a process join once, and only before its first operation."""
    return Cluster()


class ClusterTrainer(MirroredTrainer):
    @property
    def strategy(self) -> Any:
        return get_cluster().strategy

    def train(self) -> TrainingOutcome:
        if not get_cluster().rank:
            get_cluster().broadcast(None)  # releases the other workers, which wait in `run_on_all_workers`
        cuts = [(phase.cut.name, phase.cut.row_type, phase.precision) for phase in self.plan.phases]
        job = compute_checkpoint_names(self.recipe, self.dataset)[-1]
        jobs, plans = zip(*get_cluster().all_gather([job, repr(cuts)]), strict=True)
        if len(set(jobs)) > 1:
            raise InputError("The workers of TF_CONFIG were given different recipes, images or weights.")
        if len(set(plans)) > 1:
            raise InputError("The workers of TF_CONFIG differ in their processors. Set training.precision.")
        return super().train()

    def _load_checkpoint(self, path: Path) -> Checkpoint:
        get_cluster().broadcast_file(path)
        return Checkpoint.load(path)

    def _prepare_features(self, requests: list[FeatureRequest]) -> None:
        """Compute this worker's shard of all workers' cache misses, then exchange the shards."""
        workers, misses = get_cluster(), []
        for request in (request for request in requests if not request.cut.is_pixels):
            digests = set().union(
                *workers.all_gather([example.digest for example in self.features.list_missing(request)])
            )
            examples = [example for example in request.examples if example.digest in digests]
            misses.append(request._replace(examples=examples))
        self.features.prepare(miss._replace(examples=miss.examples[workers.rank :: workers.size]) for miss in misses)
        for cut, missed, view in misses:
            chunk_size = workers.size * max(1, BYTES_PER_EXCHANGE // cut.row_type.byte_count)
            for start in range(0, len(missed), chunk_size):
                shards = [missed[start + rank : start + chunk_size : workers.size] for rank in range(workers.size)]
                local_shard = shards[workers.rank]
                local_rows = self.features.open_rows(cut, local_shard, view)(np.arange(len(local_shard)))
                for rank, content in enumerate(workers.all_gather_bytes(local_rows.tobytes())):
                    rows = np.frombuffer(content, local_rows.dtype).reshape(-1, *local_rows.shape[1:])
                    if rank != workers.rank:
                        self.features.add(FeatureRequest(cut, shards[rank], view), rows)

    def _create_validator(self, phase: PhasePlan) -> Callable[[], Score | None]:
        validate = super()._create_validator(phase)
        if not self.is_distributed(phase):
            return validate
        return lambda: (score := validate()) and Score(**get_cluster().broadcast(score.measures))

    def _fit(self, phase: PhasePlan, checkpoint: Checkpoint, path: Path) -> None:
        if self.is_distributed(phase) or not get_cluster().rank:
            super()._fit(phase, checkpoint, path)
        vars(checkpoint).update(vars(self._load_checkpoint(path)))


def run_on_all_workers[Json](job: Callable[[Any], Json], out: Any) -> Json:
    """Return the chief's `job(out)`. If it trains, the other workers run the same job in a temporary directory."""
    try:
        if not get_cluster().rank:
            return get_cluster().broadcast(job(out))
        if (result := get_cluster().broadcast(None)) is None:
            with tempfile.TemporaryDirectory(prefix="kerasrecipes-") as temp_directory:
                result = get_cluster().broadcast(job(temp_directory))
        return result
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError, errors.DeadlineExceededError):
        raise KerasRecipesError("Lost contact with another worker. Start them all again to resume.") from None
