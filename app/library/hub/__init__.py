"""Finding and downloading models on the Hub."""
