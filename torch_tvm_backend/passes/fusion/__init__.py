"""Passes that merge steps, so that one kernel does the work of several."""
