"""Runs compiled graphs: the Relax VM on PyTorch's memory and stream, replayed as a CUDA graph on a GPU."""
