import pytest


@pytest.fixture
def photos(tmp_path, write_photos):
    """Enough images for a trained model's lead over an untrained one to be significant."""
    return write_photos(tmp_path / "photos", count=24, size=16)


@pytest.fixture
def tiny_recipe(photos, in_tmp_path):
    return {
        "data": {"folder": str(photos), "image_size": 4, "split": {"validation": 0.4}},
        "model": {"layers": ["Flatten"]},
        "training": {"epochs": 2, "batch_size": 4},
        "search": {
            "tuner": "random",
            "trials": 3,
            "space": {"training.learning_rate": {"min": 0.01, "max": 0.1, "scale": "log"}},
        },
    }
