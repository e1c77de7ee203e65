# kerasrecipes run vgg16_warm_up data.folder.train=train data.folder.validation=validation
# Tutorial: warm up a head on VGG16, then unfreeze all of it. Without folders of your own it takes Flowers-102.
extends: parts/plain_training.yaml

data: {tfds: oxford_flowers102, resize: crop}

model:
  backbone: vgg16
  head: {pooling: flatten, units: [1024], dropout: 0.5}

training:
  optimizer: {name: adam, global_clipnorm: 1}

phases:
  warm_up: {unfreeze: none, epochs: 10, learning_rate: 3e-4}
  all: {unfreeze: all, epochs: 10, learning_rate: 1e-5}
