# kerasrecipes run cifar10_cnn
# Tutorial: two convolutions on CIFAR-10. Published: 67%.
extends: parts/cifar10.yaml

data: {image_size: 32}

model:
  layers:
    - Conv2D: {filters: 32, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - Conv2D: {filters: 64, kernel_size: 3, activation: relu}
    - Flatten
    - Dense: {units: 32, activation: relu}

training: {optimizer: adam, epochs: 10, schedule: constant}
