"""Cards, processors and their sensors. Never imports torch."""
