# kerasrecipes benchmark flowers102_unfreezing
# Suite: MobileNetV2 and VGG19 on Flowers-102, each with three shares unfrozen.
seeds: [0, 1, 2]
runs:
  - recipe: flowers102_mobilenet_v2
    vary: {phases.fine_tune.unfreeze: [none, 10%, 20%]}
  - recipe: flowers102_vgg19
    vary: {phases.fine_tune.unfreeze: [none, 20%, 30%]}
