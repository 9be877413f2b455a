"""The new process in which `export` tries its file. It receives trials, and sends back their results."""

from __future__ import annotations

import contextlib
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .arrays import Buffer, as_tensor, buffer_for, copy_into, numpy_dtype, to_numpy
from .model import load


def _filled(buffer: Buffer, content: Any) -> Any:
    tensor = buffer.tensor
    copy_into(tensor, as_tensor(content.view(numpy_dtype(str(tensor.dtype))).reshape(tensor.shape)))
    return tensor


def _bytes(tensor: Any) -> Any:
    return to_numpy(tensor).reshape(-1).view(np.uint8)


def main() -> None:
    """A trial has the state's bytes, or None for a reset, and calls. It gives their operands, and the state.

    A call has a function's number, its operands' dtypes and shapes, and its inputs' bytes. Its tensors stay at their
    addresses. So on a GPU a function's first call launches its kernels one by one, the second replays them on copies,
    and at fixed shapes later ones run on the tensors themselves.
    """
    descriptor, path, device, state_bytes = sys.argv[1:]
    client, model = Connection(int(descriptor)), load(path, device)
    if model.manifest.get("samples"):
        model.check()
    state = Buffer([int(state_bytes)], "uint8", model._device) if int(state_bytes) else None
    operands: dict[tuple[int, int], Buffer] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (given, calls), results = client.recv(), []
            model.reset()
            if state and given is not None:
                model._vm["_write_state"](_filled(state, given))
            for number, kinds, inputs in calls:
                for n, (dtype, shape) in enumerate(kinds):
                    operands[number, n] = buffer_for(shape, dtype, model._device, operands.get((number, n)))
                buffers = [operands[number, n] for n in range(len(kinds))]
                # NaNs, so that an output which is not written shows.
                nans = [np.full_like(_bytes(each.tensor), 0xFF) for each in buffers[len(inputs) :]]
                tensors = list(map(_filled, buffers, [*inputs, *nans]))
                model._functions[f"{model._signatures[number].name}_into"](*tensors)
                results.append(list(map(_bytes, tensors)))
            if state:
                model._vm["_read_state"](state.tensor)
            client.send((results, state and _bytes(state.tensor)))
