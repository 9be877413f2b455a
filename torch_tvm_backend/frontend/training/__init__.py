"""Training: rewriting and partitioning the joint graph, and running the backward graph."""
