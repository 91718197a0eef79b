"""The backend on torch and our Triton kernels."""
