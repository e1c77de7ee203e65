"""fastai as its documentation uses it: a vision_learner and fine_tune(3).

usage: fastai_learner.py TABLE.csv TIMM_NAME SIZE
"""

import json
import sys

import pandas as pd
from fastai.vision.all import ImageDataLoaders, Resize, accuracy, set_seed, vision_learner


def main(table, name, size):
    set_seed(0)
    rows = pd.read_csv(table, dtype=str)
    rows["validates"] = rows["split"] == "validation"
    is_test = rows["split"] == "test"
    data = ImageDataLoaders.from_df(
        rows[~is_test], "/", valid_col="validates", item_tfms=Resize(size), bs=32, num_workers=0
    )
    learner = vision_learner(data, name, metrics=accuracy)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(3)
        print(json.dumps({"accuracy": learner.validate(dl=data.test_dl(rows[is_test], with_labels=True))[1]}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
