"""Tuning records on disk. Importing this package does not import PyTorch."""
