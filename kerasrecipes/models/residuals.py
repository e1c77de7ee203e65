"""Find the residual branches of a backbone from its graph, so that registered backbones have them too."""

from collections.abc import Iterable

import keras

from kerasrecipes.models.graph import sort_nodes_topologically


def compute_drop_rates(
    output: keras.KerasTensor, trained_layers: Iterable[keras.Layer], max_rate: float
) -> list[tuple[keras.KerasTensor, float]]:
    """Return the output of each residual branch before `output` that has one of `trained_layers`, and its drop rate.

    The rate rises linearly over all the branches, frozen ones included, to `max_rate` at the last.
    """
    trained_ids = {id(layer) for layer in trained_layers}
    ancestors: dict[int, frozenset[int]] = {}  # by tensor, the ids of the layers with weights that it depends on
    branches = []
    for node in sort_nodes_topologically(output):
        parents = [ancestors[id(tensor)] for tensor in node.inputs]
        layer_ids = frozenset([id(node.operation)] if node.parameter_count else []).union(*parents)
        ancestors |= {id(tensor): layer_ids for tensor in node.outputs}
        # The name matches both the layer and the operation that `+` creates.
        if type(node.operation).__name__ == "Add" and len(parents) == 2 and len(parents[0]) != len(parents[1]):
            shortcut, branch = sorted(node.inputs, key=lambda tensor: len(ancestors[id(tensor)]))
            if shortcut.shape == branch.shape:
                branches.append((branch, ancestors[id(branch)] - ancestors[id(shortcut)]))
    return [
        (branch, max_rate * depth / len(branches))
        for depth, (branch, layer_ids) in enumerate(branches, 1)
        if layer_ids & trained_ids
    ]
