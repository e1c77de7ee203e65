import numpy as np
import pytest

from kerasrecipes.tasks.single_label import SingleLabelClassification
from kerasrecipes.training.evaluation import recompute_low_margin_logits


@pytest.mark.parametrize("noise", [0.02, 0.2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_recomputation_gives_exact_labels_and_skips_large_margins(noise, seed):
    rng = np.random.default_rng(seed)
    exact = rng.normal(0, 4, (1000, 5))
    rounded = exact + rng.normal(0, noise, exact.shape)
    skipped_indices = recompute_low_margin_logits(
        SingleLabelClassification("abcde"), range(1000), rounded, lambda indices: exact[indices]
    )
    assert (rounded.argmax(axis=1) == exact.argmax(axis=1)).all()
    assert skipped_indices == set(np.flatnonzero((rounded != exact).any(axis=1)))
    assert len(skipped_indices) > 500 or noise > 1
