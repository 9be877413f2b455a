"""The candidates for each fused op. Only `library` imports PyTorch, so build workers start without it."""
