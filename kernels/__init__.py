"""Triton kernels, each with its launcher and a plain torch reference."""
