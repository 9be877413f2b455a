"""Random programs, compiled once for a box of ranges and run at several sizes in it, against their ATen graphs."""

import os
import random
from functools import partial, partialmethod

import emulator
import pytest
import torch
from judging import interpret, library_last
from programs import PURE, STATEFUL, random_program
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend import compiler
from torch_tvm_backend.frontend.ranges import Ranges, values_in
from torch_tvm_backend.ir.instances import at, symbols_of
from torch_tvm_backend.ir.view import extent
from torch_tvm_backend.lowering import SIZES, Settings, lower
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.stages import run_passes

_SCALE = 20 if os.environ.get("TORCH_TVM_CONFORMANCE") == "all" else 1
_MAX_ELEMENTS = 2**17


def symbolic(program, examples):
    """Strides follow from the shapes, and indices keep their size."""

    def run(*inputs):
        for x, example in zip(inputs, examples, strict=True):
            assert x.is_floating_point() or x.shape == example.shape
        return program(*inputs)

    module = make_fx(torch.func.functionalize(run), tracing_mode="symbolic")(*examples)
    ranges = Ranges.of(module)
    box = ranges.box_for(eval(ranges.reader)(examples))
    module.meta[SIZES] = ranges.sizes_in(box)
    return module, ranges, box


def calls(module, examples, ranges, box, rng):
    """Valid points, at the ends of the ranges and around the edges of tiles, with their inputs."""
    metas = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    likely = [[n for n in span if n in (span[0], span[-1]) or n % 4 in (0, 1)] for span in box]
    points = dict.fromkeys(tuple(map(rng.choice, likely)) for _ in range(40))
    for point in [each for each in points if all(guard.holds(each) for guard in ranges.guards)][:4]:
        inputs = []
        for meta, example in zip(metas, examples, strict=True):
            shape, strides = (ranges.function_for(sizes)(*point) for sizes in (meta.shape, meta.stride()))
            values = torch.randint(-8, 9, (extent(shape, strides),), device=example.device) / 4
            inputs.append(values.as_strided(shape, strides) if example.is_floating_point() else example)
        yield values_in(box, point), inputs


def by_interpreter(target, training, module, device):
    graph = lower(module, Settings(device), [])
    graph.training = training
    run_passes(graph, device, target or compiler.target_for(device), freeze=False)

    def run(inputs, sizes):
        point, buffers = dict(zip(graph.symbols, sizes, strict=True)), {}
        sized = at(graph, point, buffers)
        sized.constants = {buffers.get(value, value): constant for value, constant in graph.constants.items()}
        return interpret(sized, inputs, device)[0]

    return run, graph.steps


def by_kernels(module, device):
    with library_last(), compiler.observe() as seen:
        program = compiler.compile_module(module, device, parse_options({"strict": True, "tune": "off"}), [])
    return program, [choice.step for choice in seen[0].choices if choice.winner]


def count_varying_steps(seeds, device, build, *, wide=False):
    count = 0
    for seed in seeds:
        program, examples = random_program(seed, device, 4, STATEFUL if seed % 2 else PURE)
        examples = [torch.empty_like(x).copy_(x) for x in examples]
        try:
            module, ranges, box = symbolic(program, examples)
        except RuntimeError as error:
            assert "internal overlap" in str(error)  # PyTorch refuses a write through overlapping windows
            continue
        if eval(ranges.largest)(*(span[-1] for span in box)) > 4 * _MAX_ELEMENTS:
            continue
        run, steps = build(module, examples[0].device)
        count += sum(bool(symbols_of(step)) and not getattr(step, "fallback_reason", "") for step in steps)
        for sizes, ours in calls(module, examples, ranges, box, random.Random(seed)):
            theirs = [x.clone() for x in ours]
            try:
                want = module(*theirs)
            except (IndexError, RuntimeError) as error:
                if wide and "is invalid for input" in str(error):  # the traced graph has a view for other sizes
                    continue
                assert "out of bounds" in str(error) or "out of range" in str(error)  # indices for a larger size
                continue
            how = {"rtol": 1e-4, "atol": 1e-4, "msg": lambda text, where=(seed, sizes): f"{where}: {text}"}
            torch.testing.assert_close((run(list(ours), sizes), ours), (want, theirs), **how)
    return count


@pytest.mark.parametrize(
    ("first", "target", "training"), [(0, None, False), (10**5, emulator.small_gpu(), True)], ids=["cpu", "gpu"]
)
def test_lowering_and_fusion(first, target, training):
    seeds = range(first, first + 20 * _SCALE)
    assert count_varying_steps(seeds, "cpu", partial(by_interpreter, target, training)) > len(seeds) / 2


@pytest.mark.parametrize("first", range(80_000, 80_000 + 6 * _SCALE, 6))
def test_kernels(first):
    assert count_varying_steps(range(first, first + 6), "cpu", by_kernels)


@pytest.mark.parametrize("first", range(90_000, 90_000 + 3 * _SCALE, 3))
def test_cuda_kernels(cuda_like, without_tf32, first):
    assert count_varying_steps(range(first, first + 3), cuda_like(), by_kernels)


@pytest.mark.parametrize("kernels", ["none", "cuda"])
def test_wide_boxes(kernels, cuda_like, monkeypatch):
    monkeypatch.setattr("torch_tvm_backend.frontend.ranges._WIDE_TOPS", (20, 20))
    monkeypatch.setattr(Ranges, "box_for", partialmethod(Ranges.box_for, wide=True))
    if kernels == "none":
        assert count_varying_steps(
            range(200000, 200000 + 20 * _SCALE), "cpu", partial(by_interpreter, None, False), wide=True
        )
    else:
        assert count_varying_steps(range(210000, 210000 + 3 * _SCALE), cuda_like(), by_kernels)
