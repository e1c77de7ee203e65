# kerasrecipes run tf_flowers_fast
# Fast: a frozen MobileNetV2, which costs a fraction of the default backbone for each image.
extends: parts/tf_flowers.yaml

model: {backbone: mobilenet_v2}
