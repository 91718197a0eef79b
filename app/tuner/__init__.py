"""Judging a switch before it is adopted."""
