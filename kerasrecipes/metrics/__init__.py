"""Scores, their confidence intervals, decision thresholds and out-of-distribution detection. Imports no Keras."""
