"""A new decision reuses stored weights only with out-of-fold logits that chose no epoch."""

import json

import pytest

import kerasrecipes
from kerasrecipes.inference.weight_reuse import find_run_with_same_weights


@pytest.mark.slow
def test_run_with_folds_is_reused_only_from_format_3(scratch, in_tmp_path):
    run = kerasrecipes.run(scratch, {"data.split.folds": 2, "training.epochs": 1})
    expected = run.result.model_copy(update={"recipe": run.result.recipe | {"decision": {"unknown": 0.1}}})
    directory = run.folder.with_name("other")
    assert find_run_with_same_weights(expected, directory, "recipe").folder == run.folder

    # Migration has to leave the recipe equal, or the format would not be the reason for the mismatch.
    record = run.result.model_dump() | {"format": 2, "recipe": run.result.recipe | {"defaults": 2}}
    (run.folder / "result.json").write_text(json.dumps(record))
    assert kerasrecipes.load(run.folder).result.recipe == run.result.recipe
    assert find_run_with_same_weights(expected, directory, "recipe") is None
