import pytest
import small_transformer
from run_helpers import assert_same_weights

import kerasrecipes
from kerasrecipes import planner

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.slow
def test_bundled_cut_of_cached_views_trains_the_same_weights_as_no_cache(photos, monkeypatch):
    small_transformer.install(monkeypatch)
    monkeypatch.setattr(planner, "MACS_PER_BYTE", 0)
    recipe = small_transformer.create_recipe(photos, optimizer={"name": "sgd"}, learning_rate=0.1)
    recipe |= {"augment": {"flip": "horizontal", "views": 2}}
    cached = kerasrecipes.run(recipe, {"training.precision": "float32"})
    uncached = kerasrecipes.run(recipe, {"training.precision": "float32", "training.cache": False})
    assert cached.result.phases[0].cut == "block3_mlp_add+tokens_1"
    assert uncached.result.phases[0].cut is None
    assert_same_weights(cached, uncached, 1e-4)
    assert [layer.name for layer in cached.model.layers] == [layer.name for layer in uncached.model.layers]
    assert len(cached.predict(photos)) == 36
