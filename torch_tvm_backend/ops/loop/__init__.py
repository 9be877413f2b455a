"""What is worked out from a `Loop`, which is itself in `ir/` because every other kind is built on it."""
