"""Conversion of Keras graphs to LiteRT models."""
