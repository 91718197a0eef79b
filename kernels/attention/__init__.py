"""Attention, RoPE and the KV cache."""
