"""Element-wise ops, pooling and reductions."""
