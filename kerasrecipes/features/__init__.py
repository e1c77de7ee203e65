"""The outputs of a model's frozen layers. `FeatureExtractor` hides the cache, the engines and the precision."""
