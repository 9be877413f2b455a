"""The new process in which `export` tries its file. It receives trials, and sends back their results."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .arrays import Buffer, as_tensor, copy_into, numpy_dtype, to_numpy
from .model import Model, load


def _filled(buffer: Buffer, content: Any) -> Any:
    tensor = buffer.tensor
    copy_into(tensor, as_tensor(content.view(numpy_dtype(str(tensor.dtype))).reshape(tensor.shape)))
    return tensor


def _bytes(tensor: Any) -> Any:
    return to_numpy(tensor).reshape(-1).view(np.uint8)


class _Trials:
    """The tensors stay at their addresses. So on a GPU a function's first call launches its kernels one by one, the
    second replays them on copies, and later ones on the tensors themselves."""

    def __init__(self, model: Model, state_bytes: int) -> None:
        self._model, self._state = model, Buffer([state_bytes], "uint8", model._device) if state_bytes else None
        self._operands = [
            [Buffer(shape, dtype, model._device) for dtype, shape in (*each.inputs.values(), *each.outputs.values())]
            for each in model._signatures
        ]

    def _read_state(self) -> Any:
        if self._state is None:
            return None
        self._model._vm["_read_state"](self._state.tensor)
        return _bytes(self._state.tensor)

    def run(self, state: dict[int, Any], calls: Sequence[Sequence[Any]]) -> tuple[list[list[Any]], Any]:
        """`state` has the bytes to put at some offsets, after a reset. Gives each call's operands, and the state."""
        model, results = self._model, []
        model.reset()
        if self._state and state:
            whole = self._read_state()
            for offset, content in state.items():
                whole[offset : offset + len(content)] = content
            model._vm["_write_state"](_filled(self._state, whole))
        for signature, buffers, inputs in zip(model._signatures, self._operands, calls, strict=True):
            sizes = (
                np.prod(shape, dtype=int) * numpy_dtype(dtype).itemsize for dtype, shape in signature.outputs.values()
            )
            nans = [np.full(size, 0xFF, np.uint8) for size in sizes]  # so that an output which is not written shows
            tensors = list(map(_filled, buffers, [*inputs, *nans]))
            model._functions[f"{signature.name}_into"](*tensors)
            results.append(list(map(_bytes, tensors)))
        return results, self._read_state()


def main() -> None:
    descriptor, path, device, state_bytes = sys.argv[1:]
    client, trials = Connection(int(descriptor)), _Trials(load(path, device), int(state_bytes))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            client.send(trials.run(*client.recv()))
