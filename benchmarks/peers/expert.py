"""An expert's own script: frozen features in PyTorch, then logistic regression with C chosen on validation.

The chosen classifier is refitted on the training and validation images.

usage: expert.py TABLE.csv HUB_NAME SIZE [FEATURES.npz]

FEATURES.npz keeps the features, for a later call on some of the same images.
"""

import csv
import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from refitted_probe import score_refitted_probe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, DECODERS = (64, min(os.cpu_count(), 8)) if DEVICE == "cuda" else (16, 0)
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def backbone(name):
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        model = model.eval().to(DEVICE, memory_format=torch.channels_last)
        return lambda images: model.forward_features(images).mean(dim=(2, 3))
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval().to(DEVICE)
    return lambda images: model(images).last_hidden_state[:, 0]


def tensor(paths, size):
    pictures = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size), Image.BICUBIC) for path in paths]
    return ((torch.from_numpy(np.stack(pictures)) / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)


def embedded(paths, name, size):
    embed = backbone(name)
    # Emulated bfloat16 is about eight times slower than float32, and an expert would notice.
    native = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
    batches = torch.utils.data.DataLoader(paths, BATCH, num_workers=DECODERS, collate_fn=partial(tensor, size=size))
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16, enabled=native):
        return torch.cat([embed(batch.to(DEVICE)).float() for batch in batches]).cpu().numpy()


def main(table, name, size, kept=None):
    with open(table, newline="") as file:
        paths, labels, splits = map(np.array, zip(*list(csv.reader(file))[1:], strict=True))
    if kept and Path(kept).exists():
        by_path = dict(zip(*np.load(kept).values(), strict=True))
        features = np.stack([by_path[path] for path in paths])
    else:
        features = embedded(paths, name, int(size))
        if kept:
            np.savez(kept, paths, features)
    print(json.dumps({"accuracy": score_refitted_probe(features, labels, splits)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
