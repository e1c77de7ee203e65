# kerasrecipes run pets_breeds_dinov2
# Better: a frozen DINOv2-base on the 37 breeds.
data: {tfds: oxford_iiit_pet, label: label}
model: {backbone: dinov2_base}
