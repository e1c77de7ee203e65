# kerasrecipes run quickstart
# A small network in two phases on 2,300 bundled Fashion-MNIST images; downloads nothing.
# The images are Zalando Research's, under the MIT licence (quickstart.LICENSE).
data:
  arrays: quickstart.npz
  image_size: 28

model:
  layers:
    - Conv2D: {filters: 16, kernel_size: 3, padding: same, activation: relu}
    - BatchNormalization
    - MaxPooling2D
    - Conv2D: {filters: 32, kernel_size: 3, padding: same, activation: relu}
    - BatchNormalization
    - MaxPooling2D
  head: {pooling: flatten, units: [128], dropout: 0.4}

phases:
  learn: {epochs: 8, learning_rate: 1e-3, schedule: constant}
  settle: {epochs: 8, learning_rate: 5e-4, schedule: cosine}
