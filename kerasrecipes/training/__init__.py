"""Trains a plan on its features, and evaluates the weights on the validation and test splits."""
