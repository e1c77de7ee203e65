"""AutoGluon's image classifier on a timm backbone from Hugging Face.

usage: autogluon_predictor.py TABLE.csv TIMM_NAME SECONDS
"""

import json
import sys
import tempfile

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def main(table, backbone, seconds):
    rows = pd.read_csv(table, dtype=str)
    train, validation, test = (rows[rows.split == name][["path", "label"]] for name in ("train", "validation", "test"))
    with tempfile.TemporaryDirectory() as folder:
        predictor = MultiModalPredictor(label="label", problem_type="multiclass", path=f"{folder}/model", verbosity=0)
        predictor.fit(
            train,
            tuning_data=validation,
            time_limit=int(seconds),
            column_types={"path": "image_path"},
            # Its default batch of 128 leaves it only a handful of steps within the limit on a CPU.
            hyperparameters={"model.timm_image.checkpoint_name": backbone, "env.batch_size": 16},
        )
        print(json.dumps({"accuracy": float((predictor.predict(test) == test.label).mean())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
