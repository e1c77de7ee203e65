# kerasrecipes run pets_scratch_regularised
# Tutorial: the same network with augmentation, BatchNormalization and dropout.
extends: [pets_scratch.yaml, parts/photo_augmentation.yaml]

model:
  layers:
    - Conv2D: {filters: 64, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - BatchNormalization
    - Conv2D: {filters: 128, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - BatchNormalization
    - Conv2D: {filters: 256, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - BatchNormalization
    - Conv2D: {filters: 512, kernel_size: 3, activation: relu}
    - BatchNormalization
  head: {dropout: 0.3}
