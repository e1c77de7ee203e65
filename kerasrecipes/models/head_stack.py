"""Several heads along one axis, so that they train in one pass, and their weighted mean as the network's head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import layers

from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.backbone import Tensor
from kerasrecipes.models.builder import Network, list_layers_after
from kerasrecipes.models.graph import finalize_layers
from kerasrecipes.models.heads import OUTPUT_GAIN, SUMMARY_GAIN, pool_tokens, standardize_features
from kerasrecipes.recipe.schema import Head

DenseWeights = tuple[np.ndarray, np.ndarray]  # kernel and bias


@dataclass(frozen=True)
class Member:
    fold: int  # whose images it does not train on
    dropout: float
    rate_factor: float = 1.0  # of the phase's learning rate; it applies to all weights but the output bias


class HeadStack:
    """Heads without hidden layers on the features of `target`. No two members share a trainable weight."""

    def __init__(self, target: Network, head: Head, members: Sequence[Member]) -> None:
        self.target, self.members = target, tuple(members)
        self._rate_factors = np.array([member.rate_factor for member in members], np.float32)
        self._query_count = head.queries or 1
        self._blocks: list[Tensor] = []
        if target.tokens is None:
            self.summary = standardize_features(target.head_input, head)
        else:
            query_gains = np.repeat(self._rate_factors, self._query_count)
            self.summary, self._blocks = pool_tokens(target.tokens, head, query_gains)
        features = self._build_member_features()
        self._gain = OUTPUT_GAIN / features.shape[-1] if self._blocks else 1.0
        gains = (self._gain * self._rate_factors[:, None]).tolist()
        features = self._apply_dropout(layers.Rescaling(gains, name=layer_names.HEAD_POOLING)(features))
        logits = layers.EinsumDense(
            "bmf,mfc->bmc",
            (len(members), target.logits.shape[-1]),
            bias_axes="mc",
            kernel_initializer="zeros",
            name=layer_names.LOGITS,
        )(features)
        model = keras.Model(target.model.input, target.task.create_output_layer()(logits))
        new_layers = list_layers_after(target.head_input, model.output)
        self.network = replace(target, model=model, logits=logits, new_layers=new_layers)

    def merge_into_target(self, member_weights: np.ndarray, probe: DenseWeights | None = None) -> None:
        """Make the target's logits the members' logits times `member_weights`, plus those of `probe` on `summary`."""
        for layer in self.target.new_layers:
            if layer.weights and layer.name != layer_names.LOGITS:
                weights = self.network.model.get_layer(layer.name).get_weights()
                if layer_names.QUERIES_PATTERN.fullmatch(layer.name):
                    weights = [weights[0] * np.resize(self._rate_factors.repeat(self._query_count), weights[0].shape)]
                layer.set_weights(weights)
        finalize_layers(self.target.new_layers)
        self.target.model.get_layer(layer_names.LOGITS).set_weights(self.compute_output_weights(member_weights, probe))

    def compute_output_weights(self, member_weights: np.ndarray, probe: DenseWeights | None = None) -> DenseWeights:
        """Return the weights that `merge_into_target` gives the target's output layer."""
        kernels, biases = self.network.model.get_layer(layer_names.LOGITS).get_weights()
        kernels = kernels * (member_weights * self._rate_factors * self._gain)[:, None, None]
        probe_kernel, probe_bias = probe or (0.0, 0.0)
        member_count, _, output_count = kernels.shape
        summary_kernels, block_kernels = np.split(kernels, [self.summary.shape[-1]], axis=1)
        if not self._blocks:
            return summary_kernels.sum(axis=0) + probe_kernel, member_weights @ biases + probe_bias
        # In the target, each channel group of each block holds all members' queries in turn.
        group_count = len(self._blocks) * self._blocks[0].shape[1]
        block_kernel = block_kernels.reshape(member_count, group_count, -1).swapaxes(0, 1).reshape(-1, output_count)
        kernel = np.concatenate([summary_kernels.sum(axis=0) + probe_kernel / SUMMARY_GAIN, block_kernel])
        gain = self.target.model.get_layer(layer_names.HEAD_POOLING).scale
        return kernel / gain, member_weights @ biases + probe_bias

    def _build_member_features(self) -> Tensor:
        """Return (batch, members, features), with each member's features in the order of a single head."""
        member_count = len(self.members)
        if not self._blocks:
            return layers.RepeatVector(member_count)(self.summary)
        parts = [layers.RepeatVector(member_count)(layers.Rescaling(SUMMARY_GAIN)(self.summary))]
        for block in self._blocks:
            by_member = layers.Permute((2, 1, 3))(layers.Reshape((block.shape[1], member_count, -1))(block))
            parts.append(layers.Reshape((member_count, -1))(by_member))
        return layers.Concatenate()(parts)

    def _apply_dropout(self, features: Tensor) -> Tensor:
        rates = [member.dropout for member in self.members]
        starts = [index for index in range(1, len(rates)) if rates[index] != rates[index - 1]]
        # One split, since the gradient of each separate slice would be padded to the size of `features`.
        slices = keras.ops.split(features, starts, axis=1) if starts else [features]
        parts = [layers.Dropout(rates[start])(part) for start, part in zip([0, *starts], slices, strict=True)]
        return layers.Concatenate(1)(parts) if len(parts) > 1 else parts[0]
