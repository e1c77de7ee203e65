# kerasrecipes run tf_flowers_dinov2
# Better: the default recipe, a frozen DINOv2 and an attention head, on five kinds of flower.
extends: parts/tf_flowers.yaml
