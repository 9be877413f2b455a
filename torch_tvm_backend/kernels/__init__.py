"""The candidates for each fused op. Only `library` and `catalogue` import PyTorch, which build workers lack."""
