# kerasrecipes benchmark library
# Suite: the tutorials beside their better recipes, with full schedules. It takes days without a GPU.
seeds: [0, 1, 2]
runs:
  - recipe: tf_flowers_vgg16
  - recipe: tf_flowers_dinov2
  - recipe: pets_scratch
  - recipe: pets_scratch_regularised
  - recipe: pets_species_dinov2
  - recipe: pets_breeds_dinov2
  - recipe: flowers102_mobilenet_v2
  - recipe: flowers102_vgg19
  - recipe: vgg16_warm_up
  - recipe: flowers102_dinov2
  - recipe: cats_vs_dogs_dinov2
  - recipe: fashion_mnist_dense
  - recipe: fashion_mnist_cnn
  - recipe: cifar10_cnn
  - recipe: cifar10_dinov2
