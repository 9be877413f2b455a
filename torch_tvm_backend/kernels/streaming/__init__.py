"""Products of a few rows, which are bound by reading their weights: the kernels of decoding."""
