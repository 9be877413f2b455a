"""The search for faster kernels, in worker processes or on a Ray cluster."""
