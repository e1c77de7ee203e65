"""A plain Keras loop over a folder of photos, in batches of 32.

usage: plain_predict.py MODEL.keras FOLDER
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np


def main(model, folder):
    model = keras.saving.load_model(model)
    paths, size, answers = sorted(folder.iterdir()), model.input.shape[1:3], []
    for start in range(0, len(paths), 32):
        pictures = [
            keras.utils.load_img(path, target_size=size, interpolation="bicubic", keep_aspect_ratio=True)
            for path in paths[start : start + 32]
        ]
        answers += model.predict_on_batch(np.stack(pictures)).argmax(axis=1).tolist()
    print(json.dumps({"answers": answers}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
