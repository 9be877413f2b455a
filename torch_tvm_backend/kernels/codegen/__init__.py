"""Writing kernels in TIRx, and compiling them."""
