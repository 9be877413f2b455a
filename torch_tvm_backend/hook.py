"""Takes over the backend name "tvm" when Dynamo is first imported. `import torch` runs this, so it imports little.

An entry point is not enough, because Dynamo prefers its own "tvm" to one of the same name.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"
_STOCK = "torch._dynamo.backends.tvm"


def tvm_backend(module: Any, example_inputs: Any, *, mode: str | None = None, options: Any = None) -> Any:
    from .frontend.backend import compile_graph

    return compile_graph(module, example_inputs, mode=mode, options=options)


class _EntryPoint:
    """Dynamo loads it when `torch.compile` is first given our name, and so before anything is traced."""

    def load(self) -> Any:
        from .toolchain.requirements import start_reading_symbols

        start_reading_symbols()
        return tvm_backend


def _claim(module: ModuleType) -> None:
    try:
        registry = sys.modules[_REGISTRY]
        name = "torch_tvm" if module is registry else "tvm"
        # Registering a name makes lookups of it skip loading the other backends, so "tvm" waits for the stock one.
        if module is registry or os.environ.get("TORCH_TVM_OVERRIDE") != "0":
            registry._BACKENDS[name] = _EntryPoint()
            registry._COMPILER_FNS.pop(name, None)
        # `torch.compiler.load_cache_artifacts` imports Dynamo, and then has to know our kind of artifact.
        from .cache import artifacts  # noqa: F401
    except Exception as error:  # an unknown PyTorch must still import
        import logging

        logging.getLogger(__name__).warning("torch-tvm-backend could not register itself: %r", error)


class _AfterImport:
    """A finder that finds nothing itself, and calls `_claim` once one of two modules has run."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_claim(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in self.names:
                    self.names.discard(module.__name__)
                    _claim(module)

            spec.loader.exec_module = execute_and_claim  # type: ignore[method-assign]
        return spec


def install() -> None:
    if any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        return
    waiting = {name for name in (_REGISTRY, _STOCK) if name not in sys.modules}
    sys.meta_path.insert(0, _AfterImport(waiting))  # type: ignore[arg-type,unused-ignore]
    for name in {_REGISTRY, _STOCK} - waiting:
        _claim(sys.modules[name])
