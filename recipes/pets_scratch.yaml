# kerasrecipes run pets_scratch
# Tutorial: cat or dog on Oxford-IIIT Pet, with four convolutions trained from scratch. Published: 80.5%.
extends: parts/pets_species.yaml

data: {image_size: 224, resize: crop}

model:
  layers:
    - Conv2D: {filters: 64, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - Conv2D: {filters: 128, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - Conv2D: {filters: 256, kernel_size: 3, activation: relu}
    - MaxPooling2D
    - Conv2D: {filters: 512, kernel_size: 3, activation: relu}
  head: {pooling: average}

training: {optimizer: adam, epochs: 15, batch_size: 32, schedule: constant}
