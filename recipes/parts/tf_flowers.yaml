# The data and split of the tf_flowers recipes.
data:
  tfds: tf_flowers
  split: {validation: 0.12, test: 0.2}
