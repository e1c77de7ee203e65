"""Build a keras.Model from a recipe: backbones, their stages and the head."""
