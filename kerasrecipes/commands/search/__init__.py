"""Hyperparameter search: trials that share the feature cache, and the best trial's run."""
