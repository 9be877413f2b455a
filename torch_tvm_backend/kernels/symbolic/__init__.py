"""Kernels for sizes that are known only at run time."""
