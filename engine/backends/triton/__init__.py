"""The Triton backend: torch, and our kernels."""
