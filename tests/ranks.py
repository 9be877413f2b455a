"""Two processes that talk through gloo, on the loopback interface."""

import datetime
import os
import socket
import tempfile
import warnings

import torch
import torch.distributed as dist

from torch_tvm_backend.dispatch.background import background
from torch_tvm_backend.errors import FallbackWarning


def _rank(rank, rendezvous, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["TORCH_TVM_BUILD_JOBS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("error", FallbackWarning)
    warnings.simplefilter("ignore", FutureWarning)  # newer releases rename the collectives
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2, timeout=timeout)
    for case in cases:
        torch._dynamo.reset()
        torch.manual_seed(0)
        try:
            case()
        except Exception as error:
            raise AssertionError(f"{case} failed on rank {rank}") from error
        background.wait()
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(*cases):
    """Both call each case in turn, and share a cache."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/rendezvous", cases), nprocs=2)
