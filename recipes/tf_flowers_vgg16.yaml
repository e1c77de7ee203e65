# kerasrecipes run tf_flowers_vgg16
# Tutorial: VGG16 unfrozen in three stages on five kinds of flower. Published: 84.8%, 87.4% and 88.6% after each.
extends: [parts/tf_flowers.yaml, parts/plain_training.yaml]

data: {image_size: 200, resize: crop}

model:
  backbone: vgg16
  head: {pooling: average, units: [512, 256], batch_norm: true, dropout: [0.7, 0.5]}

training: {optimizer: adam, monitor: loss, early_stopping: 5}

phases:
  frozen: {unfreeze: none, epochs: 50, learning_rate: 1e-4}
  block5: {unfreeze: block5, epochs: 80, learning_rate: 1e-5}
  all: {unfreeze: all, epochs: 80, learning_rate: 1e-6}
