"""Plan each phase: its trainable layers, cuts and precisions. The plan does not depend on the cache's capacity."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import keras
from keras.layers import BatchNormalization, Conv2D, DepthwiseConv2D, Normalization, SeparableConv2D

from kerasrecipes.backends import get_fast_precisions
from kerasrecipes.data.dataset import merge_unlabelled_count
from kerasrecipes.data.splits.assignment import Folds
from kerasrecipes.models.backbones.catalog import BACKBONES, is_imported
from kerasrecipes.models.builder import Network
from kerasrecipes.models.bundles import find_last_bundle, pack_bundle
from kerasrecipes.models.graph import GraphNode, get_producer, sort_nodes_topologically
from kerasrecipes.models.head_stack import HeadStack
from kerasrecipes.models.heads import get_token_grid
from kerasrecipes.models.lora import count_saved_parameters, supports_lora
from kerasrecipes.models.residuals import compute_drop_rates
from kerasrecipes.models.saved_model import compute_probe_output
from kerasrecipes.recipe.schema import Model, Phase, ResolvedRecipe
from kerasrecipes.storage.cache import RowType
from kerasrecipes.storage.record import Precision
from kerasrecipes.system.hardware import has_gpu

MACS_PER_BYTE = 30  # a disk reads a byte in about the time that a CPU takes for this many multiply-adds
MIN_MACS_FOR_REDUCED_PRECISION = 10**12  # multiply-adds; a shorter job takes seconds in float32
INT8_BACKBONES = "dinov2_small", "dinov2_base", "vgg16", "vgg19"  # measured to be much faster in int8, and as accurate
STEPS_PER_EXECUTION, MAX_UNPADDED_STEPS = 8, 256
FLOAT16_STORAGE = "float16_storage"  # the precision of tokens that are computed in float32 and stored in float16
FLOAT16_PROBE_RANGE = 2**-6, 2**9  # of the largest token value; 128 times below overflow, 256 times above subnormals


@dataclass(frozen=True)
class Cut:
    """A tensor that everything after it depends on alone."""

    tensor: keras.KerasTensor = field(compare=False)
    name: str
    position: int  # of its node in topological order; 0 is the input
    mac_count: int  # multiply-adds per image before it
    precision: str = "float32"

    @property
    def is_pixels(self) -> bool:
        return self.position == 0

    @property
    def compute_precision(self) -> str:
        return "float32" if self.precision == FLOAT16_STORAGE else self.precision

    @property
    def row_type(self) -> RowType:
        """Values that are computed below float32 are stored in bfloat16, which has the range of float32."""
        dtype = {"float32": "float32", FLOAT16_STORAGE: "float16"}.get(self.precision, "bfloat16")
        return RowType(tuple(self.tensor.shape[1:]), "uint8" if self.is_pixels else dtype)

    @property
    def in_float32(self) -> "Cut":
        return replace(self, precision="float32")


class TokenSample(NamedTuple):
    blocks: int
    grid: tuple[int, int]
    patches: int  # of the grid, in each training step


@dataclass(frozen=True)
class PhasePlan:
    name: str
    index: int
    settings: Phase
    layers: tuple[keras.Layer, ...]  # those that train
    learning_rates: tuple[float, ...]  # the highest learning rate of each
    first_trained: int  # the position of the earliest of them among the model's nodes
    cut: Cut  # where validation starts, in float32 unless evaluation recomputes the labels that rounding could change
    training_cut: Cut  # where training starts: the same, or the pixels if they change every epoch
    fit_cut: Cut  # where `fit` starts: the training cut, or the tokens if an attention head trains on a sample of them
    sampled_tokens: TokenSample | None
    views: tuple[int | None, ...]  # the fixed views that epochs cycle through; None is the plain image; empty if fresh
    reason: str  # why training starts there
    steps: int  # in an epoch
    mac_count: int  # multiply-adds per image in `fit`
    precision: Precision
    stop: int | None = None  # the epoch after which it ends, if before its schedule does; 0 skips the phase
    lora_layers: tuple[keras.Layer, ...] = ()  # those of `layers` whose kernels train through LoRA
    stack: HeadStack | None = None  # the heads that it trains in place of the network's
    folds: Folds | None = None  # with `stack`, the images that it trains on

    @property
    def stored_views(self) -> tuple[int | None, ...]:
        """Pixels are stored plain and augmented as they are read."""
        return (None,) if self.training_cut.is_pixels else self.views

    @property
    def plain_cut(self) -> Cut:
        """Where a prediction for a training image starts, so that it reads the features that training cached."""
        return self.cut if self.training_cut.is_pixels else self.training_cut

    @property
    def fit_row_type(self) -> RowType:
        """The shape and dtype of the input of `fit` for one image."""
        rows, sample = self.fit_cut.row_type, self.sampled_tokens
        return replace(rows, shape=(sample.blocks, 1 + sample.patches, rows.shape[2])) if sample else rows

    @property
    def weights(self) -> list[keras.Variable]:
        return [weight for layer in self.layers for weight in layer.weights]

    @property
    def trainable_parameters(self) -> int:
        # Not `trainable_weights`, which reflects the phase that last set the `trainable` flags.
        layers = [layer for layer in self.layers if not isinstance(layer, Normalization)]
        weights = [weight for layer in layers for weight in layer.weights if not weight.name.startswith("moving_")]
        saved_count = sum(count_saved_parameters(layer, self.settings.lora_rank or 0) for layer in self.lora_layers)
        return sum(math.prod(weight.shape) for weight in weights) - saved_count


@dataclass(frozen=True)
class Plan:
    phases: tuple[PhasePlan, ...]
    pixels: Cut
    logits: Cut
    poolings: tuple[Cut, ...]  # the backbone's small pooled outputs
    cache_bytes: int = 0  # of all the features and pixels that the phases read

    @property
    def first_trained(self) -> int:
        return min((phase.first_trained for phase in self.phases), default=sys.maxsize)

    @property
    def final_cut(self) -> Cut:
        """The last cut that lies before everything that any phase trains."""
        return min((phase.cut for phase in self.phases), key=lambda cut: cut.position)

    def list_cuts_computed_with(self, cut: Cut) -> list[Cut]:
        """Add the poolings at `cut`: they are nearly free, and let a run with another head compute no features."""
        peers = [peer for peer in self.poolings if peer.mac_count == cut.mac_count and peer.tensor is not cut.tensor]
        return [cut, *(replace(peer, position=cut.position, precision=cut.compute_precision) for peer in peers)]

    def is_unchanged(self, cut: Cut, start: int, stop: int) -> bool:
        """Return whether the phases from index `start` to before `stop` train no layer before `cut`."""
        return all(cut.position < phase.first_trained for phase in self.phases[start:stop])


def make_plan(
    recipe: ResolvedRecipe, network: Network, counts: Mapping[str, int], frozen_precision: str | None = None
) -> Plan:
    """`counts` has the image count of each split. A resumed run passes its original `frozen_precision`."""
    nodes, counts = sort_nodes_topologically(network.model.output), merge_unlabelled_count(counts)
    pixels, *cuts = find_cuts(nodes)
    head, held_out_count = recipe.model.head, counts["validation"] + counts["test"]
    total_mac_count = cuts[-1].mac_count * sum(counts.values())
    frozen_precision = frozen_precision or _select_frozen_precision(recipe, network, total_mac_count)
    phases: list[PhasePlan] = []
    stored_views: dict[tuple[Cut, int], set[int | None]] = {}  # by cut and the number of phases that modified it
    for name, settings in recipe.phases.items():
        layers = _select_trained_layers(recipe, name, network)
        if settings.drop_path and not compute_drop_rates(network.logits, layers, settings.drop_path):
            raise recipe.error(f"phases.{name}.drop_path", "has no effect: this phase unfreezes no residual branch.")
        trained_ids = {id(layer) for layer in layers}
        first_trained = next(position for position, node in enumerate(nodes) if id(node.operation) in trained_ids)
        views = tuple(range(min(recipe.augment.views or 0, settings.epoch_count))) if settings.augment else (None,)
        cached_views = () if settings.has_batch_augmentation else views
        # Only published weights are rounded, and only where training reads the result.
        first_modified = min((phase.first_trained for phase in phases), default=len(nodes)) if cached_views else 0
        frozen_cuts = [cut for cut in cuts if cut.position < first_trained and cut.mac_count]
        frozen_cuts += _list_bundle_cuts(network, nodes, first_trained)
        candidates = [cut for cut in frozen_cuts if cut.mac_count > MACS_PER_BYTE * cut.row_type.byte_count]
        # int8 applies only to cached layers, so an explicit request caches them even if that saves no time.
        requires_int8 = recipe.training.precision == "int8" and not phases and cached_views and recipe.training.cache
        candidates = candidates or (frozen_cuts if requires_int8 else [])
        candidates = [
            replace(cut, precision=frozen_precision)
            if cut.position < first_modified and (frozen_precision != FLOAT16_STORAGE or cut.tensor is network.tokens)
            else cut
            for cut in candidates
        ]
        candidates.sort(key=lambda cut: (-cut.mac_count, cut.row_type.byte_count, -cut.position))
        if not recipe.training.cache:
            cut, reason = pixels, "training.cache is false"
        elif not candidates:
            cut, reason = pixels, "too little is frozen for a cache to save time"
        else:
            cut, reason = candidates[0], "everything before it is frozen"
            change_count = sum(phase.first_trained <= cut.position for phase in phases)
            stored_views.setdefault((cut, change_count), set()).update(cached_views)
            if settings.has_batch_augmentation:
                reason = "mixup, cutmix, rand_augment and augment.layers change the pixels on every step"
            elif not views:
                reason = "every epoch augments anew; set augment.views to cache a few versions of each image"
        if requires_int8 and cut is pixels and settings.unfrozen_percent != 100:
            message = "int8 is for cached layers, and no layer is frozen. Unfreeze less, or use float32."
            raise recipe.error("training.precision", message)
        training_cut = cut if cached_views else pixels
        fit_cut, token_sample, tokens = training_cut, None, network.tokens
        if tokens is not None and settings.unfrozen_percent == 0 and head.tokens and head.tokens < tokens.shape[2] - 1:
            fit_cut = next(cut for cut in (training_cut, *cuts) if cut.tensor is tokens)
            token_sample = TokenSample(tokens.shape[1], get_token_grid(tokens), head.tokens)
        fit_nodes = nodes[fit_cut.position + 1 :]
        tuned_ids = trained_ids - {id(layer) for layer in network.new_layers}
        image_count = counts["train"] * settings.epoch_count
        trained_precision = _select_trained_precision(recipe, fit_nodes, tuned_ids, image_count)
        phases.append(
            PhasePlan(
                name=name,
                index=len(phases),
                settings=settings,
                layers=layers,
                learning_rates=_compute_learning_rates(settings, network, layers),
                first_trained=first_trained,
                cut=cut if network.task.has_margins else cut.in_float32,
                training_cut=training_cut,
                fit_cut=fit_cut,
                sampled_tokens=token_sample,
                views=views,
                reason=reason,
                steps=_compute_step_count(settings, counts["train"]),
                mac_count=sum(node.mac_count for node in fit_nodes),
                precision=Precision(training_cut.precision, trained_precision),
                lora_layers=_select_lora_layers(recipe, name, [layer for layer in layers if id(layer) in tuned_ids]),
            )
        )
    if any(phase.training_cut is pixels for phase in phases):
        stored_views[pixels, 0] = {None}
    cache_bytes = sum(
        cut.row_type.byte_count * (held_out_count + counts["train"] * len(views))
        for (cut, _), views in stored_views.items()
    )
    return Plan(tuple(phases), pixels, cuts[-1], _list_pooling_cuts(network), cache_bytes)


def make_stack_plan(plan: Plan, stack: HeadStack, folds: Folds) -> Plan:
    """Adapt `plan` so that its first phase trains `stack` on `folds`."""
    first, network = plan.phases[0], stack.network
    first = replace(
        first,
        stack=stack,
        folds=folds,
        layers=network.new_layers,
        learning_rates=(first.settings.learning_rate,) * len(network.new_layers),
        steps=_compute_step_count(first.settings, len(folds.examples)),
    )
    return replace(plan, phases=(first, *plan.phases[1:]))


def make_fold_plan(plan: Plan, image_count: int) -> Plan:
    """Adapt `plan` to `image_count` training images. A fold validates on the features that other folds train on."""
    phases = (
        replace(phase, steps=_compute_step_count(phase.settings, image_count), cut=phase.plain_cut)
        for phase in plan.phases
    )
    return replace(plan, phases=tuple(phases))


def find_cuts(nodes: list[GraphNode]) -> list[Cut]:
    last_use = {id(tensor): position for position, node in enumerate(nodes) for tensor in node.inputs}
    cuts: list[Cut] = []
    live_tensors: list[keras.KerasTensor] = []
    mac_count = 0
    for position, node in enumerate(nodes):
        mac_count += node.mac_count
        live_tensors = [tensor for tensor in (*live_tensors, *node.outputs) if last_use.get(id(tensor), 0) > position]
        if len(live_tensors) == 1 and live_tensors[0] is node.outputs[0]:
            cuts.append(Cut(live_tensors[0], node.operation.name, position, mac_count))
    return cuts


def _list_bundle_cuts(network: Network, nodes: list[GraphNode], first_trained: int) -> list[Cut]:
    """A head that reads an earlier block bypasses the later ones. Their cuts must carry that block's tokens too."""
    output = network.backbone.spatial_features if network.backbone else None
    if output is None or not (bundle := find_last_bundle(nodes, output, first_trained)):
        return []
    position, parts = bundle
    name = "+".join(get_producer(part).operation.name for part in reversed(parts))
    return [Cut(pack_bundle(parts), name, position, sum(node.mac_count for node in nodes[: position + 1]))]


def _select_frozen_precision(recipe: ResolvedRecipe, network: Network, mac_count: int) -> str:
    if recipe.training.precision != "auto":
        return recipe.training.precision
    precision = select_frozen_precision(recipe.model, mac_count)
    if precision != "float32" or network.tokens is None or not recipe.model.pretrained:
        return precision
    if recipe.model.backbone not in BACKBONES and not is_imported(recipe.model):
        return FLOAT16_STORAGE
    # A registered or imported backbone's output can have any scale.
    max_magnitude = abs(compute_probe_output(network.tokens, network.model.input)).max()
    return FLOAT16_STORAGE if FLOAT16_PROBE_RANGE[0] < max_magnitude < FLOAT16_PROBE_RANGE[1] else precision


def select_frozen_precision(model: Model, mac_count: int) -> str:
    if mac_count <= MIN_MACS_FOR_REDUCED_PRECISION or not model.pretrained:
        return "float32"
    precision = "bfloat16" if has_gpu() else "int8" if model.backbone in INT8_BACKBONES else "float32"
    return precision if precision in get_fast_precisions() else "float32"


def _select_trained_precision(
    recipe: ResolvedRecipe, nodes: list[GraphNode], tuned_ids: set[int], image_count: int
) -> str:
    """`tuned_ids` are the ids of the backbone's trainable layers."""
    if recipe.training.precision != "auto":
        return recipe.training.precision.replace("int8", "float32")
    mac_count = image_count * sum(
        node.mac_count for node in nodes if isinstance(node.operation, Conv2D) or id(node.operation) in tuned_ids
    )
    # A CPU's depthwise convolutions are several times slower in bfloat16, and so are narrow ones.
    has_depthwise = any(isinstance(node.operation, DepthwiseConv2D | SeparableConv2D) for node in nodes)
    is_faster = (
        has_gpu() or (recipe.model.backbone and not has_depthwise)
    ) and mac_count > 3 * MIN_MACS_FOR_REDUCED_PRECISION
    return "bfloat16" if is_faster and "bfloat16" in get_fast_precisions() else "float32"


def _compute_step_count(settings: Phase, image_count: int) -> int:
    """Round a long epoch's step count up to a multiple of `STEPS_PER_EXECUTION`, with slightly smaller batches."""
    steps = math.ceil(image_count / settings.batch_size)
    return steps + -steps % STEPS_PER_EXECUTION if steps > MAX_UNPADDED_STEPS and settings.batch_size > 2 else steps


def _list_pooling_cuts(network: Network) -> tuple[Cut, ...]:
    pooled = network.backbone.pooled.items() if network.backbone else ()
    ancestors = ((tensor, sort_nodes_topologically(tensor)) for name, tensor in pooled if name != "flatten")
    return tuple(
        Cut(tensor, nodes[-1].operation.name, len(nodes) - 1, sum(node.mac_count for node in nodes))
        for tensor, nodes in ancestors
    )


def _compute_learning_rates(settings: Phase, network: Network, layers: tuple[keras.Layer, ...]) -> tuple[float, ...]:
    rates: dict[int, float] = {}
    if backbone := network.backbone:
        base_rate = settings.backbone_learning_rate or settings.learning_rate
        for index, unit in enumerate(backbone.units):
            later_stages = sum(first_unit > index for first_unit in backbone.stages.values())
            rates |= dict.fromkeys(map(id, unit), base_rate * settings.layer_decay**later_stages)
    return tuple(rates.get(id(layer), settings.learning_rate) for layer in layers)


def _select_lora_layers(recipe: ResolvedRecipe, name: str, tuned_layers: list[keras.Layer]) -> tuple[keras.Layer, ...]:
    if not recipe.phases[name].lora_rank:
        return ()
    if not (layers := tuple(filter(supports_lora, tuned_layers))):
        raise recipe.error(f"phases.{name}.lora_rank", "has no effect: this phase unfreezes no Dense or Conv2D layer.")
    return layers


def _select_trained_layers(recipe: ResolvedRecipe, name: str, network: Network) -> tuple[keras.Layer, ...]:
    settings, backbone = recipe.phases[name], network.backbone
    if backbone is None:
        return network.new_layers
    if settings.unfrozen_percent is None:
        first_unit = backbone.stages[settings.unfreeze]
    else:
        unit_count = len(backbone.units)
        first_unit = unit_count - math.ceil(unit_count * Fraction(str(settings.unfrozen_percent)) / 100)
    layers = [layer for unit in backbone.units[first_unit:] for layer in unit]
    if recipe.model.pretrained and not settings.train_batch_norm:
        layers = [layer for layer in layers if not isinstance(layer, BatchNormalization)]
    return *layers, *network.new_layers
