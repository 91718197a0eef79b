"""The two engines, side by side, and the choice between them."""
