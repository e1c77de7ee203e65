"""The commands other than `run`. None imports another."""
