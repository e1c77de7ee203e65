"""The on-disk formats of runs, searches and the cache. Nothing here imports Keras."""
