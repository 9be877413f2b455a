"""Tiny models and misbehaving backends, loaded by the workers as `bench_subjects.py:FACTORY`."""

import os
import signal
import time

import torch
from torch import nn
from torch._dynamo import register_backend


def tiny():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(2, 8)


@register_backend
def sleepy(graph, example_inputs, options):
    def run(*inputs):
        time.sleep(options["ms"] / 1000)
        return graph(*inputs)

    return run


@register_backend
def stale(graph, example_inputs):
    """Like a CUDA graph that missed its kernels: right for as long as the input stays the same."""
    first = []

    def run(*inputs):
        if not first:
            first.append(graph(*inputs))
        return first[0]

    return run


@register_backend
def raises(graph, example_inputs):
    raise NotImplementedError("no such op")


@register_backend
def dies(graph, example_inputs):
    os.kill(os.getpid(), signal.SIGKILL)
