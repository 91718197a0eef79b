"""Products with dense weights, for decode and for prefill."""
