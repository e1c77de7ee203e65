"""The model that a phase's `fit` runs: the network after the cut, with the layers that exist only in training."""

from typing import Any

import keras
import numpy as np

from kerasrecipes.models.builder import Network
from kerasrecipes.models.bundles import create_cut_input, is_bundle
from kerasrecipes.models.graph import GraphNode, replay_graph
from kerasrecipes.models.lora import create_lora_layer
from kerasrecipes.models.residuals import compute_drop_rates
from kerasrecipes.planner import PhasePlan


def build_phase_model(network: Network, phase: PhasePlan, seed: int) -> keras.Model:
    """Return a model that shares the layers of `network`, except those with LoRA. Call it within `use_precision`."""
    start, output, settings = phase.fit_cut.tensor, network.model.output, phase.settings
    name = f"phase_{phase.index + 1}"
    if not (settings.lora_rank or settings.drop_path or is_bundle(start)):
        return keras.Model(start, output, name=name)
    seeds = np.random.default_rng([seed, phase.index]).integers(2**31, size=len(phase.lora_layers)).tolist()
    copies = {
        id(layer): create_lora_layer(layer, settings.lora_rank or 0, layer_seed)
        for layer, layer_seed in zip(phase.lora_layers, seeds, strict=True)
    }
    branches = compute_drop_rates(output, phase.layers, settings.drop_path) if settings.drop_path else []
    drop_rates = {id(branch): rate for branch, rate in branches}

    def call_node(node: GraphNode, *arguments: Any, **keywords: Any) -> Any:
        outputs = copies.get(id(node.operation), node.operation)(*arguments, **keywords)
        if rate := drop_rates.get(id(node.outputs[0])):
            mask_shape = None, *[1] * (len(outputs.shape) - 1)
            layer_name = f"{node.operation.name}_drop_path"
            outputs = keras.layers.Dropout(rate, mask_shape, dtype=outputs.dtype, name=layer_name)(outputs)
        return outputs

    inputs, starts = create_cut_input(start)
    return keras.Model(inputs, replay_graph(starts, [output], call_node)[0], name=name)
