"""The PyTorch oracle that every kernel is held to."""
