"""Unit-length image embeddings. Their features are shared with runs through the cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kerasrecipes.commands.audit.nearest_neighbors import normalize_rows, split_into_blocks
from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.features.extractor import FeatureExtractor, FeatureRequest
from kerasrecipes.models.builder import build_network
from kerasrecipes.planner import make_plan
from kerasrecipes.recipe.resolver import DEFAULT_BACKBONE, resolve_for_counts
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.cache import Store
from kerasrecipes.training.recipe_loader import load_recipe


def compute_embeddings(
    recipe: ResolvedRecipe, dataset: Dataset, examples: Sequence[Example], store: Store
) -> np.ndarray:
    """Return the centered, pooled features of the recipe's pretrained backbone, or else of the default one."""
    overrides: dict[str, object] = dict.fromkeys(("phases", "training", "augment", "search", "model.head"))
    overrides |= dict.fromkeys(("model.teacher", "data.unlabelled"))
    if not recipe.model.pretrained or recipe.model.earlier_run:  # an earlier run may have learnt the wrong labels
        overrides |= {"model.backbone": DEFAULT_BACKBONE, "model.weights": None, "data.image_size": None}
    frozen_recipe = resolve_for_counts(load_recipe(recipe, overrides), dataset.counts)
    plan = make_plan(frozen_recipe, build_network(frozen_recipe, dataset.classes), dataset.counts)
    features = FeatureExtractor(frozen_recipe, get_image_format(frozen_recipe, dataset), plan, store)
    pooled_cut = replace(plan.poolings[0], precision=plan.final_cut.compute_precision)
    if any(cut.tensor is pooled_cut.tensor for cut in plan.list_cuts_computed_with(plan.final_cut)):
        # The same pass then gives what a run's head reads, too.
        features.prepare([FeatureRequest(plan.final_cut, features.list_missing(FeatureRequest(pooled_cut, examples)))])
    read_rows = features.open_rows(pooled_cut, examples)
    vectors = np.empty((len(examples), *pooled_cut.row_type.shape), np.float32)
    for rows in split_into_blocks(np.arange(len(examples)), vectors.shape[1]):
        vectors[rows] = read_rows(rows)
    # Without their mean, which is large for a CNN, the cosines of unrelated images are near 0 for every backbone.
    vectors -= vectors.mean(axis=0, dtype=np.float64)
    return normalize_rows(vectors)
