"""PyTorch's converter from TorchScript to an exported program, which it documents but keeps in a private module."""

from torch._export.converter import TS2EPConverter as TS2EPConverter
