"""Compiles a function once for ranges of sizes, with no Dynamo and no frontend, and holds it to eager at several."""

import itertools
import random
from dataclasses import dataclass

import torch
from support import Run
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from torch_tvm_backend import compiler
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.lowering import SIZES
from torch_tvm_backend.options import parse_options

_PRIMES = (211, 223, 227, 229)  # no other size of a test has these values, so each stands for its symbol


@dataclass
class Ranged(Run):
    ranges: list

    def at(self, sizes, args):
        return self.compilations[0].program(list(args), tuple(sizes))

    def points(self, count=2, seed=0):
        """The corners of the ranges, and random points between."""
        rng = random.Random(seed)
        return [*itertools.product(*self.ranges), *([rng.randint(*each) for each in self.ranges] for _ in range(count))]


def traced(function, make, ranges):
    """`make(*sizes)` gives the arguments. An axis that varies has one of the sizes, or a multiple of one."""
    args, other = make(*_PRIMES[: len(ranges)]), make(*(n + 2 for n in _PRIMES[: len(ranges)]))

    def run(*tensors):
        for tensor, a, b in zip(tensors, args, other, strict=True):
            for size, first, second in zip(tensor.shape, a.shape, b.shape, strict=True):
                assert first != second or size == first  # which pins it
        return tree_leaves(function(*tensors))

    module = make_fx(torch.func.functionalize(run), tracing_mode="symbolic", _allow_non_fake_inputs=True)(*args)
    sizes = module.meta[SIZES] = {}
    for node, example in zip(module.graph.find_nodes(op="placeholder"), args, strict=True):
        for size, value in zip(node.meta["val"].shape, example.shape, strict=True):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                number = next(n for n, prime in enumerate(_PRIMES) if value % prime == 0)
                sizes[size.node.expr] = symbol(number, *ranges[number]) * (value // _PRIMES[number])
    return module, args[0].device


def compile_for(function, make, ranges, weights=(), **options):
    module, device = traced(function, make, ranges)
    with compiler.observe() as seen:
        compiler.compile_module(module, device, parse_options({"strict": True, "tune": "off", **options}), weights)
    return Ranged(function, None, seen, ranges)


def assert_like_eager(function, make, ranges, weights=(), tolerance=1e-4, **options):
    """Written arguments are compared too. Gives the run, for its `kernels` and `fallbacks`."""
    run = compile_for(function, make, ranges, weights, **options)
    for sizes in run.points():
        ours = make(*sizes)
        theirs = [each.clone() for each in ours]
        with torch.no_grad():
            got, want = run.at(sizes, ours), tree_leaves(function(*theirs))
        how = {"rtol": tolerance, "atol": tolerance, "msg": lambda text, sizes=sizes: f"at {sizes}: {text}"}
        torch.testing.assert_close((got, list(ours)), (want, theirs), **how)
    return run
