# CIFAR-10 with the official test split, and 1,000 training images set aside for validation.
data:
  tfds: cifar10
  split: {validation: 0.0167}
