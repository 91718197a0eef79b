"""Hyper-connections, which keep several residual streams, and the n-gram embedding that feeds them."""
