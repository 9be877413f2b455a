"""The hardware and versions that a result depends on."""

import platform
from importlib import metadata

import torch

from torch_tvm_backend.toolchain.x86 import processor_name


def describe_environment(device: torch.device) -> dict[str, str]:
    cpu = processor_name(platform.processor() or platform.machine())
    environment = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "cpu": cpu,
        "threads": str(torch.get_num_threads()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        environment |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    for package in ("apache-tvm", "torch-tvm-backend"):
        try:
            environment[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            environment[package] = "unknown"
    return environment
