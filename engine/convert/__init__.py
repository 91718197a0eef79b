"""Making GGUF files: from checkpoints, and synthetic ones."""
