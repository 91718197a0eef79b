"""Model files: reading headers, converting checkpoints, writing synthetic models."""
