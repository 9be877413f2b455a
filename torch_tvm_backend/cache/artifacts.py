"""Our files in `torch.compiler.save_cache_artifacts()`. Importing Dynamo imports this, so it imports little."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from ..compat.cache_artifacts import CacheArtifact, CacheArtifactFactory, CacheArtifactManager
from ..options import default_cache_dir

_TYPE = "torch_tvm"
_NAME = r"kernels/tvm_\w+_[0-9a-f]{16}\.(so|graph)|records/[0-9a-f]{24}\.json"


def contents(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    """The contents of the files that exist. Names are paths within the cache."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError):
            found[name] = (root / name).read_bytes()
    return found


def restore(root: Path, name: str, content: bytes) -> None:
    from .files import write_atomically, write_if_absent

    if not re.fullmatch(_NAME, name):
        raise ValueError(f"{name!r} is not the name of a file in torch-tvm-backend's cache")
    (root / "kernels").mkdir(mode=0o755, parents=True, exist_ok=True)
    (write_atomically if name.endswith(".graph") else write_if_absent)(root / name, content)


def announce(root: Path, names: Iterable[str]) -> None:
    for name, content in contents(root, names).items():
        CacheArtifactManager.record_artifact(_TYPE, name, content)


@CacheArtifactFactory.register
class CachedFile(CacheArtifact):
    @staticmethod
    def type() -> str:
        return _TYPE

    def populate_cache(self) -> None:
        restore(default_cache_dir(), self.key, self.content)
