"""Measured prefill and decode rates."""
