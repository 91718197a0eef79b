"""The GPU's cache of an MoE model's experts, over pinned RAM and the disk."""
