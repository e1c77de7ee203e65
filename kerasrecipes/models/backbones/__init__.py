"""Published image models, rebuilt from built-in Keras layers so that a saved model loads in plain Keras."""
