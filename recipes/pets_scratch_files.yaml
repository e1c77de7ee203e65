# kerasrecipes run pets_scratch_files data.folder=oxford-iiit-pet/images
# Tutorial: the same on the downloaded folder, with labels from file names such as Birman_12.jpg and pug_7.jpg.
extends: pets_scratch.yaml

data:
  folder: images
  label_pattern: '(.+)_\d+'
  relabel: {'[A-Z]*': cat, '*': dog}   # the cat breeds are the ones with a capital
  split: {pooled: false}
