"""Holding a kernel against its reference."""
