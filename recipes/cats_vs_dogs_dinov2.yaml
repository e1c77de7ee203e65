# kerasrecipes run cats_vs_dogs_dinov2
# Better: a frozen DINOv2 on cats_vs_dogs.
data:
  tfds: cats_vs_dogs
  image_size: 168
  limit: {train: 1000, validation: 500}   # the ensemble trains on both; data.limit=null uses all images
