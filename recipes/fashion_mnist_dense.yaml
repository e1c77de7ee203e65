# kerasrecipes run fashion_mnist_dense
# Tutorial: one hidden layer on Fashion-MNIST. Published: 87%.
extends: parts/fashion_mnist.yaml

model:
  layers:
    - Flatten
    - Dense: {units: 128, activation: relu}

training: {optimizer: adam, epochs: 10, schedule: constant}
