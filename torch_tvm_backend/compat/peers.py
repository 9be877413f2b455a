"""PyTorch's own backends, as `torch-tvm bench` needs them."""

from torch._dynamo.backends.tvm import tvm as stock_tvm_backend  # the name "tvm" now finds ours
from torch._inductor.runtime.benchmarking import benchmarker  # its `benchmark_gpu` times Inductor's autotuning

__all__ = ["benchmarker", "stock_tvm_backend"]
