"""Tuned profiles, and the evidence that they keep."""
