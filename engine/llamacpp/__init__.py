"""The backend on llama-cpp-python's low-level binding."""
