"""Predictions and heat maps from a stored run, and predictions from its export."""
