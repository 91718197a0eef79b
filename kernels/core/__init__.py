"""How kernels are declared, launched and compiled, and all that is vendor-specific."""
