"""Parse, validate and resolve recipes, keeping the source line of each key. Never imports Keras."""
