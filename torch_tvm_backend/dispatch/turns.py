"""Timing while another process uses the device picks wrong winners, so processes take turns."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch


@contextlib.contextmanager
def alone_on(device: torch.device) -> Iterator[None]:
    """Keep this user's other processes from timing on the same device meanwhile. A thread may nest it."""
    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # includes a timeout: a noisy timing is better than none
            path = Path(tempfile.gettempdir(), f"torch-tvm-{os.geteuid()}-{name}.lock")
            stack.enter_context(filelock.FileLock(path, is_singleton=True).acquire(timeout=120, poll_interval=0.005))
        yield
