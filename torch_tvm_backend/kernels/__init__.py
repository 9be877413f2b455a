"""The candidates for each fused op. Only `library` and `catalogue` import PyTorch, so build workers start without it."""
