"""Saved graphs, for warm starts and `aot_compile`: our counterpart of Inductor's FX graph cache."""
