"""The strided graph between ATen and Relax. It imports neither PyTorch nor TVM."""
