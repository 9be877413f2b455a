"""Uses of the internals of PyTorch and TVM, each with its reason. tests/compat fails where one no longer holds."""
