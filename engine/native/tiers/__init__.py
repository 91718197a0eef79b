"""Mixtures that are larger than VRAM: hot experts on the GPU, the rest in pinned RAM or on disk."""
