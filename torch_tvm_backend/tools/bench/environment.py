"""The hardware and versions that a result depends on."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch


def describe_environment(device: torch.device) -> dict[str, str]:
    cpu = _cpu_name()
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


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"^model name\s*:\s*(.+)$", cpuinfo.read_text(), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()
