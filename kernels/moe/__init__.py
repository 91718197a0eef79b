"""Mixtures of experts: routing, their products and the expert cache."""
