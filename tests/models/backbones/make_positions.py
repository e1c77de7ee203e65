"""Writes positions.npz with the publishers' own code. It needs torch, timm and transformers, and not kerasrecipes."""

from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

TIMM = {"convnext_tiny": "convnext_tiny.fb_in22k", "mobilenet_v4_small": "mobilenetv4_conv_small.e2400_r224_in1k"}

# Whole patches of 14, and sides that become odd on the way through a convolutional network.
pixels = np.random.default_rng(0).integers(0, 256, (1, 42, 70, 3), dtype=np.uint8)
images = torch.tensor((pixels / 255 - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD).float().permute(0, 3, 1, 2)
with torch.no_grad():
    positions = {
        name: timm.create_model(published, pretrained=True).eval().forward_features(images).flatten(2).mT
        for name, published in TIMM.items()
    }
    positions["dinov2_base"] = transformers.AutoModel.from_pretrained("facebook/dinov2-base")(images).last_hidden_state
np.savez_compressed(Path(__file__).with_name("positions.npz"), pixels=pixels, **positions)
