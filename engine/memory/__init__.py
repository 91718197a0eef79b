"""What a model will take of VRAM and RAM, and what to do when that is too much. Never imports torch."""
