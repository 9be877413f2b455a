"""A step in one short line, for people."""

from collections.abc import Sequence

from ..ops.attention import Attention
from ..ops.contraction import Contraction, Conv
from ..ops.group import Fused
from ..ops.group.bundle import Bundle
from ..ops.projections import Projections
from ..ops.refresh import Refresh
from ..ops.scan import Scan
from ..ops.sort import Sort
from ..ops.weight_gradient import WeightGradient
from . import expr as E
from .steps import Call, Launch, Loop, Step
from .view import View

_PLUMBING = {"const", "index", "load", "accumulator", "cast", "round_to", "checked"}


def _size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _operations(*roots: E.Expr) -> str:
    return ",".join(dict.fromkeys(node.op for node in E.walk(roots) if node.op not in _PLUMBING))


def _arithmetic(loop: Loop) -> str:
    return _operations(loop.value)


def _projections(step: Projections) -> str:
    weights = {source.weight: source for source in step.sources}.values()
    narrow = {"int4" if source.scales else source.weight.dtype for source in weights} - {step.dtype}
    columns = "+".join(str(source.columns) for source in weights)
    before, after = _operations(step.x), _operations(*(store.value for store in step.stores))
    parts = [f"[{before}]", step.dtype, f"{step.rows}x{step.depth} *", *narrow, f"{step.depth}x{columns}", f"[{after}]"]
    return " ".join(["projections", *(part for part in parts if part != "[]")])


def _conv(conv: Conv) -> str:
    kind = "deform_conv" if conv.offsets else "conv_transpose" if conv.transposed else "conv"
    settings = {"stride": (conv.stride, 1), "pad": (conv.padding, 0), "dilation": (conv.dilation, 1)}
    extras = [f" {name}={_size(value)}" for name, (value, usual) in settings.items() if set(value) != {usual}]
    return f"{kind} {{}}{''.join(extras)}" + (f" groups={conv.groups}" if conv.groups > 1 else "")


def summarize(step: Step) -> str:
    if isinstance(step, Fused):
        return " + ".join(map(summarize, step.parts))
    if isinstance(step, Launch):
        return summarize(step.op)
    if isinstance(step, Refresh):
        return "check for changed weights"
    if isinstance(step, Bundle):
        return f"{len(step.loops)} small loops [{_operations(*(loop.value for loop in step.loops)) or 'copy'}]"
    if isinstance(step, Projections):
        return _projections(step)
    if isinstance(step, Contraction):
        operands = f"{'tf32' if step.tf32 else step.x.dtype} {_size(step.x.shape)} * {_size(step.weight.shape)}"
        text = (_conv(step) if isinstance(step, Conv) else "matmul {}").format(operands)
        return f"{text} [{_arithmetic(step.epilogue)}]".removesuffix(" []")
    if isinstance(step, WeightGradient):
        return f"conv weight gradient {step.x.dtype} {_size(step.x.shape)} * {_size(step.out.shape)}"
    if isinstance(step, Loop):
        kind = "reduce" if step.reduced else "loop"
        return f"{kind} {step.out.dtype} {_size(step.shape)} [{_arithmetic(step) or 'copy'}]"
    if isinstance(step, Scan):
        return f"scan {step.loop.out.dtype} {_size(step.loop.shape)} [{_arithmetic(step.loop)}]"
    if isinstance(step, Sort):
        return f"sort {step.x.dtype} {_size(step.x.shape)} first={step.values.shape[1]}"
    if isinstance(step, Attention):
        masks = " masked" * bool(step.mask) + " causal" * step.causal + (f" band={step.band}" if step.band else "")
        return f"attention {step.out.dtype} {_size(step.query.shape)} keys={step.key.shape[2]}{masks}"
    views = [operand for operand in step.inputs() if isinstance(operand, View)]
    name = step.name if isinstance(step, Call) else type(step).__name__
    return " ".join([name, *(f"{view.dtype} {_size(view.shape)}" for view in views[:3])])
