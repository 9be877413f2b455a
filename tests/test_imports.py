"""Imports point one way. Those inside functions count, and those under `if TYPE_CHECKING` too."""

import ast
import functools
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torch_tvm_backend"


@functools.cache
def imports():
    """For each module of the package, those that it imports. Names are relative to the package, as "ir.view"."""
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in files}
    found = {}
    for name, path in files.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                imported.update(full if (full := f"{base}.{each.name}") in modules else base for each in node.names)
        found[name.removesuffix(".__init__").partition(".")[2]] = {x.partition(".")[2] for x in imported & modules}
    return found


def test_no_two_modules_import_each_other():
    pairs = [(a, b) for a, imported in imports().items() for b in imported if a < b and a in imports()[b]]
    assert not pairs


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("compat", {"frontend", "runtime", "dispatch", "kernels", "lowering", "passes", "tools"}),
        ("runtime", {"frontend", "dispatch", "kernels", "lowering", "passes", "tools"}),
        ("kernels", {"frontend", "cache", "tools"}),
        ("lowering", {"kernels"}),
        ("passes", {"kernels"}),
    ],
)
def test_a_folder_imports_nothing_from_those_above_it(folder, forbidden):
    inside = {name: imported for name, imported in imports().items() if name.partition(".")[0] == folder}
    assert inside
    assert not [(name, x) for name, imported in inside.items() for x in imported if x.partition(".")[0] in forbidden]
