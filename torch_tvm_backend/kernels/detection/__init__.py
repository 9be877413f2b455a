"""Kernels for the steps of detectors."""
