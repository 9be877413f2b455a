"""Passes that decide where values lie, and when steps run."""
