"""What happens between the matrix products: norms, gating and quantised activations."""
