"""Convolutions and matrix products on tensor cores."""
