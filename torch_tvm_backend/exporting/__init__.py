"""A model as one TVM module, which runs without PyTorch and without this package."""
