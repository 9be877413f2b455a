"""Where the weights and the state of all of a model's functions lie, and the safetensors file that holds them."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch

from ..ir.view import round_up
from ..lowering.builder import dtype_name
from ..runtime.frame import flat

ALIGNMENT = 256  # bytes, of each tensor
PAGE = 2**16  # the largest in use; the weights start on a multiple of it
_PIECE_BYTES = 2**20
_SAFETENSORS_TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
}


@dataclass(frozen=True)
class State:
    name: str  # as the user knows it
    offset: int
    nbytes: int
    source: int | None  # where its first value is among the weights; None for zeros
    layout: torch.Tensor  # on the meta device

    def entry(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": dtype_name(self.layout.dtype), "shape": list(self.layout.shape)}

    def view_in(self, whole: Any) -> torch.Tensor:
        """Its part of all the state's bytes."""
        own = torch.from_numpy(whole[self.offset : self.offset + self.nbytes]).view(self.layout.dtype)
        return own.as_strided(self.layout.shape, self.layout.stride())


def bytes_of(tensor: torch.Tensor) -> Any:
    """All the memory from its first element to its last, as a NumPy array."""
    return flat(tensor.detach()).view(torch.uint8).cpu().numpy()


class Storage:
    """Weights with the same bytes are stored once, so shapes share whichever they prepare in the same way.

    `prefix` is what the traces have before the names that the user knows.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._weights: dict[str, tuple[int, str, torch.Tensor]] = {}  # by digest: the offset, a name and the values
        self.states: dict[str, State] = {}
        self.weights_bytes = self.state_bytes = self._sum = self._sum_of_sums = 0

    def add_weight(self, name: str, tensor: torch.Tensor) -> int:
        content = bytes_of(tensor)
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._weights:
            self._weights[digest] = self.weights_bytes, f"{len(self._weights)}.{name}", tensor
            self.weights_bytes += round_up(len(content), ALIGNMENT)
            self._add_to_checksum(content)
        return self._weights[digest][0]

    def _add_to_checksum(self, content: Any) -> None:
        for start in range(0, len(content), _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            sums = np.pad(piece, (0, -len(piece) % ALIGNMENT)).view("<u4").cumsum(dtype=np.uint64)
            self._sum_of_sums += self._sum * len(sums) + int(sums.sum())
            self._sum += int(sums[-1])

    @property
    def checksum(self) -> str:
        """Fletcher's, over 32-bit words, as `native/weights.h` computes it at the speed of memory."""
        return f"{self._sum % 2**64:016x}{self._sum_of_sums % 2**64:016x}"

    def add_state(self, name: str, tensor: torch.Tensor) -> int:
        if name not in self.states:
            content = flat(tensor).view(torch.uint8)
            source = self.add_weight(name, tensor) if content.any() else None
            layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            self.states[name] = State(name.removeprefix(self._prefix), self.state_bytes, len(content), source, layout)
            self.state_bytes += round_up(len(content), ALIGNMENT)
        return self.states[name].offset

    @property
    def header_start(self) -> str:
        """It tells these weights from any others."""
        return f'{{"__metadata__": {{"id": "{hashlib.sha256("".join(self._weights).encode()).hexdigest()}"}}'

    def header(self) -> bytes:
        """The format allows no gaps, so each tensor is flat and includes its padding."""
        starts = [offset for offset, _, _ in self._weights.values()]
        entries = ""
        for (start, name, tensor), end in zip(self._weights.values(), [*starts, self.weights_bytes][1:], strict=True):
            dtype = _SAFETENSORS_TYPES.get(tensor.dtype)
            shape = [(end - start) // (tensor.itemsize if dtype else 1)]
            entry = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [start, end]}
            entries += f", {json.dumps(name)}: {json.dumps(entry)}"
        text = f"{self.header_start}{entries}}}".encode()
        length = round_up(8 + len(text), 4096) - 8
        return length.to_bytes(8, "little") + text.ljust(length)

    def write(self, file: BinaryIO) -> None:
        file.write(self.header())
        for _, _, tensor in self._weights.values():
            content = bytes_of(tensor)
            file.write(content)
            file.write(bytes(-len(content) % ALIGNMENT))
