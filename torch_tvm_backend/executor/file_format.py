"""An exported file: a shared library, then its weights as safetensors unless they lie beside it, then a trailer.

The trailer is the manifest as JSON, and a footer. The system's loader crashes on a truncated library, so
`read` comes first.
"""

from __future__ import annotations

import json
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

# A file has the first that can describe it, so that earlier releases read all that they can run.
FIXED, WITH_RANGES, EXTENDED = FORMATS = 1, 2, 3
WEIGHTS_SUFFIX = ".safetensors"
_MAGIC = b"TORCHTVM"
_FOOTER = struct.Struct("<QQQ8s")  # the library's size and CRC-32, the manifest's size, and the magic


def weights_beside(path: Path) -> Path:
    return path.with_name(path.name + WEIGHTS_SUFFIX)


def trailer(manifest: str, library: bytes) -> bytes:
    return manifest.encode() + _FOOTER.pack(len(library), zlib.crc32(library), len(manifest.encode()), _MAGIC)


def read(file: BinaryIO) -> tuple[bytes, dict[str, Any]]:
    """The library, and the manifest."""
    path, size = file.name, file.seek(0, 2)
    file.seek(max(size - _FOOTER.size, 0))
    library_size, checksum, manifest_size, magic = _FOOTER.unpack(file.read().rjust(_FOOTER.size))
    if magic != _MAGIC or library_size + manifest_size + _FOOTER.size > size:
        raise ValueError(f"{path} is truncated or stripped, or is not a model that torch-tvm-backend exported")
    file.seek(0)
    if zlib.crc32(library := file.read(library_size)) != checksum:
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    file.seek(size - _FOOTER.size - manifest_size)
    try:
        manifest = json.loads(file.read(manifest_size))
    except ValueError:
        raise ValueError(f"{path} is damaged: its manifest is not JSON") from None
    if manifest.get("format") not in FORMATS:
        raise ValueError(f"{path} has format {manifest.get('format')}, and this release reads up to {FORMATS[-1]}")
    return library, manifest


def read_manifest(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return read(file)[1]
