"""Stable sort and top-k."""
