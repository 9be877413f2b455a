"""What Dynamo's `ShapeEnv` knows about a graph's symbols. The backend interface tells nothing of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, SymExprPrinter
from torch.utils._pytree import tree_leaves

Facts = Mapping[sympy.Symbol, tuple[int | None, Any]]  # for each symbol, its value in tracing and its range


def env_of(module: torch.fx.GraphModule) -> Any:
    """The one in which an ATen graph was traced."""
    metas = (leaf for node in module.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    owners = (meta.node if isinstance(meta, torch.SymInt) else getattr(meta, "fake_mode", None) for meta in metas)
    return next((owner.shape_env for owner in owners if owner is not None), None)


def expression(size: Any) -> Any:
    """With the replacements that guards have led to, as of `s1` by `2 * s0`."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint_of(size: Any) -> int:
    """Its value in tracing, with no guard. One that depends on data counts as large."""
    return int(size.node.hint or 2**62) if isinstance(size, torch.SymInt) else size


def as_python(expr: Any) -> str:
    return SymExprPrinter().doprint(expr)


@functools.lru_cache(2**12)
def python_function(source: str) -> Callable[..., Any]:
    """`source` is a lambda around text from `as_python`."""
    return eval(source, dict(SYMPY_INTERP))


def conditions(env: ShapeEnv) -> Iterator[Any]:
    """All that holds of the sizes in a valid call. A guard that a symbol's range implies is never recorded."""
    asserted = (each.expr for group in env.deferred_runtime_asserts.values() for each in group)
    for condition in (*(guard.expr for guard in env.guards), *asserted):
        yield from sympy.And.make_args(env.replace(condition))
    for each, bounds in env.var_to_range.items():
        ends = (sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)
        yield from (holds(env.replace(each), end, evaluate=False) for holds, end in ends if end.is_Integer)


def merge_equal_symbols(env: ShapeEnv) -> None:
    """From `a <= b` and `b <= a`, Dynamo does not conclude that one can replace the other. No box fits such a pair."""
    gaps = [sympy.expand(each.gts - each.lts) for each in conditions(env) if isinstance(each, sympy.Le | sympy.Ge)]
    for gap in dict.fromkeys(gap for gap in gaps if len(gap.free_symbols) > 1 and -gap in gaps):
        if gap.free_symbols <= env.backed_var_to_val.keys():
            env.evaluate_expr(sympy.Eq(gap, 0))


def thaw(env: ShapeEnv) -> None:
    """`torch.export` leaves it frozen, and it would then answer further questions without recording their guards."""
    env.frozen = False


def guard_on_limit(symbol: sympy.Symbol, limit: int, env: ShapeEnv) -> None:
    """A call in which the symbol is larger gets another graph."""
    env.evaluate_expr(sympy.Le(symbol, limit))


def facts_about(symbols: Iterable[sympy.Symbol], env: ShapeEnv) -> Facts:
    hints = env.backed_var_to_val
    return {each: (int(hints[each]) if each in hints else None, env.var_to_range[each]) for each in symbols}


def env_with(facts: Facts) -> ShapeEnv:
    """One in which the symbols of an earlier process mean what they meant there."""
    env = ShapeEnv()
    for each, (hint, bounds) in facts.items():
        env.var_to_range[each] = bounds
        if hint is not None:
            env.add_backed_var_to_val(each, hint)
    return env


def name_of(symbol: sympy.Symbol, env: ShapeEnv) -> str:
    """In the user's terms, such as `x.size()[1]`."""
    name: Any = next((source.name for source in env.var_to_sources.get(symbol, ())), str(symbol))
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name() if callable(name) else name)


def _line(place: Any) -> str:
    return " ".join(str(place.maybe_user_loc or place).split())


def pinned_in_tracing(env: ShapeEnv) -> Iterator[tuple[sympy.Symbol, int, str]]:
    """The sizes that were symbolic until a source line made them constants, each with its value and that line."""
    for each, value in env.replacements.items():
        if value.is_Integer and each in env.replacements_slocs:
            yield each, int(value), _line(env.replacements_slocs[each])


def guards_on(symbol: sympy.Symbol, env: ShapeEnv) -> list[str]:
    """Those that tie it to other sizes or to single values, each with its source line."""
    narrow = (g for g in env.guards if len(g.expr.free_symbols) > 1 or isinstance(g.expr, sympy.Eq))
    return [f"{g.expr} is guarded by {_line(g.sloc)}" for g in narrow if symbol in env.replace(g.expr).free_symbols]
