"""Private names of PyTorch and TVM are used in compat/ alone, and all those used anywhere exist in this release."""

import ast
import functools
import pkgutil
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[2] / "torch_tvm_backend"
# Private by their spelling, but documented, or used by every backend and unchanged for years.
STABLE = (
    "torch._dynamo.config",
    "torch._dynamo.lookup_backend",
    "torch._dynamo.mark_static_address",
    "torch._inductor.aoti_",
    "torch._inductor.config",
    "torch._inductor.list_options",
    "torch._ops.Op",
    "torch._subclasses.FakeTensor",
    "torch._subclasses.fake_tensor.",
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.utils._pytree.",
    "torch.utils._sympy.",
)
PRIVATE_ATTRIBUTES = {"_C", "_cdata", "_expr", "_ffi_api", "_is_zerotensor", "_orig_mod", "_use_count", "_version"}
# It runs without PyTorch, so it cannot import compat/. It asks a PyTorch that is loaded already for its stream.
EXEMPT = {("executor/arrays.py", "_C")}
OPTIONAL = ("torch._C._cuda_", "torch.compiler._is_compiling_flag")  # test_torch_internals.py has these


def names_in(source):
    """The dotted names that it imports from PyTorch or TVM or reaches through them, and known private attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            dotted = [ast.unparse(node)] if isinstance(node, ast.Attribute) and node not in inner else []
        yield from (name for name in dotted if re.fullmatch(r"(torch|tvm|tvm_ffi)(\.\w+)+", name))
        word = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else None
        if word in PRIVATE_ATTRIBUTES:
            yield word


def is_private(name):
    is_operator = name.startswith("torch.ops.") or ("." in name and hasattr(torch.ops.aten, name.partition(".")[2]))
    return bool(re.search(r"(^|\.)_(?!_)", name)) and not is_operator and not name.startswith(STABLE)


@functools.cache
def uses():
    files = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    return sorted({(file, name) for file, text in files.items() for name in names_in(text)})


@pytest.mark.parametrize(
    "source", ["torch._C._has_storage(x)", "from torch._guards import Guard", "x._version", "getattr(m, '_orig_mod')"]
)
def test_a_private_use_is_recognized(source):
    assert any(map(is_private, names_in(source)))


def test_only_compat_uses_private_names():
    outside = [(file, name) for file, name in uses() if not file.startswith("compat/") and is_private(name)]
    assert set(outside) == EXEMPT


def test_every_private_name_of_pytorch_exists():
    """Also those on paths that no other test takes on this machine."""
    names = {name for _, name in uses() if name.startswith("torch.") and "._" in name}
    for name in sorted(name for name in names if not name.startswith((*OPTIONAL, "torch.ops."))):
        assert pkgutil.resolve_name(name) is not None
