"""How a model would run here, and which to recommend."""
