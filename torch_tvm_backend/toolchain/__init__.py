"""Building and loading kernels, and what they are built for. Importing this package does not import PyTorch."""
