"""Data and its loaders: known cards, and the tile sizes and defaults for each."""
