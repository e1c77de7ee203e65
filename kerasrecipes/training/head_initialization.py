"""Initializes a new head from statistics of the training images."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.assignment import sample_examples
from kerasrecipes.features.engines import open_engine
from kerasrecipes.models import layer_names
from kerasrecipes.models.builder import Network
from kerasrecipes.models.heads import adapt_layers, list_unadapted_layers
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.training.data_loader import ReadRows, compute_sample_weights

SAMPLE_SIZE = 256
CHUNK_SIZE = 16


def initialize_head(
    network: Network,
    train_examples: Sequence[Example],
    settings: Phase,
    start: keras.KerasTensor,
    create_reader: Callable[[Sequence[Example]], ReadRows],
) -> None:
    """Adapt the head's normalization, and set the class priors as the output bias, which would learn them too slowly.

    Centred features carry no prior. `create_reader` returns a reader of some examples' values at `start`, by index.
    """
    if not (layers := list_unadapted_layers(network.new_layers)):
        return
    examples = sample_examples(train_examples, SAMPLE_SIZE, 0, every_class=False)
    engine = open_engine(start, [layer.input for layer in layers], len(examples))
    read = create_reader(examples)
    chunks = np.split(np.arange(len(examples)), range(CHUNK_SIZE, len(examples), CHUNK_SIZE))
    adapt_layers(layers, (engine(read(indices)) for indices in chunks))
    targets = network.task.compute_targets(train_examples)
    priors = np.average(targets, axis=0, weights=compute_sample_weights(network.task, targets, settings))
    bias = network.model.get_layer(layer_names.LOGITS).bias
    bias.assign(np.broadcast_to(network.task.compute_prior_logits(priors, len(targets)), bias.shape).copy())
