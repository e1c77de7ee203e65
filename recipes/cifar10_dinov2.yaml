# kerasrecipes run cifar10_dinov2
# Better: a frozen DINOv2 on CIFAR-10 images enlarged to 224 pixels.
extends: parts/cifar10.yaml

data:
  limit: {train: 10000}   # data.limit=null trains on all of them
