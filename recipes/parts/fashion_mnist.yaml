# Fashion-MNIST at its own size, with the official test split.
data:
  tfds: fashion_mnist
  image_size: 28
  split: {validation: 0.05}
