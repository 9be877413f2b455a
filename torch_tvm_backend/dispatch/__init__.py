"""One choice for each fused op: a cached record, else a measurement, else a heuristic."""
