"""The new process in which `export` tries its file. It receives trials, and sends back their results."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .arrays import Buffer, as_tensor, buffer_for, copy_into, numpy_dtype, to_numpy
from .model import load


def _typed(content: Any, dtype: str, shape: Sequence[int]) -> Any:
    return content.view(numpy_dtype(dtype)).reshape(shape)


def _filled(buffer: Buffer, content: Any) -> Any:
    tensor = buffer.tensor
    copy_into(tensor, as_tensor(_typed(content, str(tensor.dtype), tensor.shape)))
    return tensor


def _bytes(tensor: Any) -> Any:
    return to_numpy(tensor).reshape(-1).view(np.uint8)


def main() -> None:
    """A trial has each state tensor's bytes, or none for a reset, and calls. It gives their operands, and the state.

    A call has a function's number, its operands' dtypes and shapes, and its inputs' bytes. Its tensors stay at their
    addresses. So on a GPU a function's first call launches its kernels one by one, the second replays them on copies,
    and at fixed shapes later ones run on the tensors themselves.
    """
    descriptor, path, device = sys.argv[1:]
    client, model = Connection(int(descriptor)), load(path, device)
    if model.manifest.get("samples"):
        model.check()
    states = {each["name"]: each for each in model.manifest["state_tensors"]}
    names = [each["name"] for each in model.manifest["functions"]]
    operands: dict[tuple[int, int], Buffer] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (given, calls), results = client.recv(), []
            model.reset()
            pairs = zip(states.items(), given, strict=False)
            model.set_state({name: _typed(content, each["dtype"], each["shape"]) for (name, each), content in pairs})
            for number, kinds, inputs in calls:
                for n, (dtype, shape) in enumerate(kinds):
                    operands[number, n] = buffer_for(shape, dtype, model._device, operands.get((number, n)))
                buffers = [operands[number, n] for n in range(len(kinds))]
                # NaNs, so that an output which is not written shows.
                nans = [np.full_like(_bytes(each.tensor), 0xFF) for each in buffers[len(inputs) :]]
                tensors = list(map(_filled, buffers, [*inputs, *nans]))
                model._functions[f"{names[number]}_into"](*tensors)
                results.append(list(map(_bytes, tensors)))
            client.send((results, [_bytes(each.tensor) for each in model.get_state().values()]))
