"""The llama.cpp backend, on its low-level binding."""
