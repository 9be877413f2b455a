"""A plan as one straight-line Python function, so that a new shape costs only some integer arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ..compat.torch_internals import empty_strided, untracked_view
from ..ir.view import ITEM_SIZES
from ..lowering import fallback
from ..lowering.builder import dtype_name
from . import host
from .kernel import Kernel
from .layouts import is_host_scalar, operation_of
from .plan import Plan
from .sizes import Size, Sizes, as_python, product

# One block or one thread works through each row, so with longer or fewer ones PyTorch's reductions are faster.
_LONG_ROW, _LONGEST_ROW, _MANY_ROWS = 2**15, 2**20, 128


def _variable(node: fx.Node) -> str:
    return f"v_{node.name}"


def define(text: str, constants: Mapping[str, Any], device: torch.device) -> Callable[[list[Any]], Any]:
    """The function that a Source spells out."""
    scope = {"math": math, "torch": torch, "empty": empty_strided[device.type], **constants}
    scope |= {"conforming": host.conforming, "tracked_view": host.tracked_view, "untracked_view": untracked_view}
    exec(compile(text, "<symbolic program>", "exec"), scope)
    return scope.pop("run")


class Source:
    """The function takes the list of arguments. It returns None, having done nothing, for those that it declines."""

    def __init__(
        self,
        module: fx.GraphModule,
        plan: Plan,
        functions: Mapping[fx.Node, Callable[..., Any]],
        *,
        pass_tensors: bool,
    ) -> None:
        self._module, self._plan, self._functions, self._layouts = module, plan, functions, plan.layouts
        self._address = "" if pass_tensors else ".data_ptr()"
        self.constants: dict[str, Any] = {}
        self._sizes: dict[Size, str] = {}
        self._results = set(module.graph.output_node().all_input_nodes)
        addressing = (node for node in plan.needs if node in plan.kernels or self._layouts.is_view(node))
        self._addressed = {source for node in addressing for source in plan.needs[node]}
        body, conditions = list(self._body()), list(dict.fromkeys(self._conditions()))
        arguments = module.graph.find_nodes(op="placeholder")
        lines = [f"[{', '.join(map(_variable, arguments))}] = args"]
        if not self._layouts.guarded:  # some ops save another dtype than their fakes announce, or no tensor at all
            dtypes = [getattr(node.meta.get("val"), "dtype", None) for node in arguments]
            lines += [f"if [getattr(arg, 'dtype', None) for arg in args] != {self._constant(dtypes)}: return None"]
        lines += [f"{symbol} = {_variable(node)}{reader}" for symbol, (node, reader) in self._layouts.symbols.items()]
        lines += [f"{name} = {as_python(size)}" for size, name in self._sizes.items()]
        lines += [f"if not ({' and '.join(conditions)}): return None"] if conditions else []
        self.text = "\n    ".join(["def run(args):", *lines, *body])

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self._sizes.setdefault(size, f"n{len(self._sizes)}")

    def _tuple(self, sizes: Sizes) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes)})"

    def _geometry(self, node: fx.Node) -> str:
        return f"{self._tuple(self._layouts[node].shape)}, {self._tuple(self._layouts[node].strides)}"

    def _argument(self, given: Any) -> str:
        if isinstance(given, fx.Node):
            return _variable(given)
        if isinstance(given, list | tuple):
            items = "".join(f"{self._argument(item)}, " for item in given)
            return f"[{items}]" if isinstance(given, list) else f"({items})"
        if isinstance(given, dict):
            return f"{{{', '.join(f'{key!r}: {self._argument(item)}' for key, item in given.items())}}}"
        return repr(given) if given is None or type(given) in (bool, int) else self._constant(given)

    def _conditions(self) -> Iterator[str]:
        yield from (f"{self._size(size)} > 0" for size in self._layouts.positive)
        for kernel in self._plan.kernels.values():
            if kernel.loop.reduced and not isinstance(kernel.shape[-1], int):
                rows, length = self._size(product(*kernel.shape[:-1])), self._size(kernel.shape[-1])
                yield f"{length} <= ({_LONGEST_ROW} if {rows} >= {_MANY_ROWS} else {_LONG_ROW})"

    def _body(self) -> Iterator[str]:
        last_reader = {source: node for node, sources in self._plan.needs.items() for source in sources}
        for node, sources in self._plan.needs.items():
            if node.op == "output":
                yield f"return {self._argument(list(node.args[0]))}"  # type: ignore[arg-type]
                return
            yield from self._statements(node)
            if dead := [_variable(source) for source in sources if last_reader[source] is node]:
                yield f"del {', '.join(dead)}"

    def _statements(self, node: fx.Node) -> Iterator[str]:
        name, meta = _variable(node), node.meta.get("val")
        if node in self._plan.kernels:
            yield f"{name} = empty({self._geometry(node)}, {self._constant(meta.dtype)})"  # type: ignore[union-attr]
            yield f"{self._constant(self._functions[node])}({', '.join(self._launch(self._plan.kernels[node]))})"
        elif self._layouts.is_view(node):
            layout, view = self._layouts[node], "tracked_view" if node in self._results else "untracked_view"
            yield f"{name} = {view}({_variable(layout.owner)}, {self._geometry(node)}, {self._size(layout.offset)})"
        elif node.op == "get_attr":
            yield f"{name} = {self._constant(operator.attrgetter(str(node.target))(self._module))}"
        else:
            if node.op != "placeholder":
                yield f"{name} = {self._call(node)}"
            if self._may_differ(node):
                promise = f"{self._geometry(node)}, {self._constant(meta.dtype)}"  # type: ignore[union-attr]
                yield f"{name} = conforming({name}, {promise}, {str(operation_of(node)[0].target)!r})"

    def _may_differ(self, node: fx.Node) -> bool:
        """Whether we count on a layout that nothing has checked."""
        if node not in self._layouts or is_host_scalar(node.meta["val"]):
            return False
        return not self._layouts.guarded if node.op == "placeholder" else node in self._addressed

    def _call(self, node: fx.Node) -> str:
        function = host.SHORTCUTS.get(node.target) or fallback.function_of(node)
        named = (f"{key}={self._argument(value)}" for key, value in node.kwargs.items())
        return f"{self._constant(function)}({', '.join([*map(self._argument, node.args), *named])})"

    def _launch(self, kernel: Kernel) -> Iterator[str]:
        for access in kernel.accesses:
            yield _variable(access.source) + self._address
            yield self._size(product(access.offset, ITEM_SIZES[dtype_name(access.source.meta["val"].dtype)]))
        yield from map(self._size, kernel.varying)
        for source, dtype in kernel.scalars:
            number = _variable(source) + (".item()" if is_host_scalar(source.meta["val"]) else "")
            yield f"{'float' if dtype == 'float32' else 'int'}({number})"
