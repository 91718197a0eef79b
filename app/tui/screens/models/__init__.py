"""Choosing a model: on the first run, from this PC, or from the Hub."""
