"""Runs an exported module. Nothing here imports PyTorch or TVM's compiler."""
