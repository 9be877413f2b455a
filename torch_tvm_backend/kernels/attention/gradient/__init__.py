"""Attention's backward pass on Hopper. `family.py` explains how its launches fit together."""
