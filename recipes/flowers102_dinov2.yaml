# kerasrecipes run flowers102_dinov2
# Better: the default recipe on Flowers-102, with the official splits.
data: {tfds: oxford_flowers102}
