"""Seeded random programs: chains of ops over inputs with odd shapes, strides and offsets.

Values stay small and well conditioned, and only exact ones reach an op that jumps, so any large error is a fault.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

_SIZES = (1, 2, 3, 4, 4, 5, 6, 8, 8, 9, 12, 16, 17)
_LARGEST = 6000  # elements


def _strided(rng, shape, device):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    strides, step = [0] * len(shape), rng.choice((1, 1, 1, 2))
    for axis in reversed(order):
        if rng.random() > 0.08:
            strides[axis], step = step, step * shape[axis] + rng.choice((0, 0, 0, 1, 4))
    offset = rng.choice((0, 0, 1, 3, 4))
    values = torch.randint(-8, 9, (offset + step,), generator=torch.Generator().manual_seed(rng.getrandbits(31))) / 4
    return values.to(device).as_strided(shape, strides, offset)


def _factors(rng, count):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def _view(rng, x, new):
    axis, rank = rng.randrange(x.dim()), x.dim()
    size, order = x.shape[axis], rng.sample(range(rank), rank)
    start, step, shape = rng.randrange(size), rng.choice((1, 1, 2, 3)), _factors(rng, x.numel())
    return rng.choice(
        [
            lambda v: v.permute(order),
            lambda v: v.reshape(shape),
            lambda v: v.reshape(shape),
            lambda v: v.contiguous(),
            lambda v: v[(slice(None),) * axis + (slice(start, None, step),)],
            lambda v: v.unsqueeze(0).select(axis + 1, start),
            lambda v: v.unsqueeze(axis).expand(*v.shape[:axis], step, *v.shape[axis:]),
            lambda v: v.unfold(axis, size - start, step),
            lambda v: v.chunk(2, axis)[-1],
        ]
    ), []


def _movement(rng, x, new):
    axis, before, after = rng.randrange(x.dim()), rng.randrange(3), rng.randrange(3)
    size = x.shape[axis]
    picks = torch.tensor([rng.randrange(-size, size) for _ in range(rng.choice(_SIZES))], device=x.device)

    def overwrite(v):
        v = v.clone()
        v.narrow(axis, size // 2, size - size // 2).mul_(-1)
        return v

    return rng.choice(
        [
            (lambda v: v.flip(axis), []),
            (lambda v: v.roll(before + 1, axis), []),
            (lambda v: F.pad(v, (before, after), value=0.5), []),
            (lambda v: v.repeat(*[1] * (v.dim() - 1), 2), []),
            (lambda v, at: v[(slice(None),) * axis + (at,)], [new(picks)]),
            (overwrite, []),
        ]
    )


def _join(rng, x, new):
    axis, other = rng.randrange(x.dim()), new(x.shape, reuse=True)
    return rng.choice(
        [
            lambda v, w: torch.cat([v, w], axis),
            lambda v, w: torch.cat([w, v, v.relu()], axis),
            lambda v, w: torch.cat([torch.cat([v, w], axis).relu(), torch.cat([v, w, v], axis)], axis),
            lambda v, w: torch.stack([v, w], axis),
        ]
    ), [other]


def _pointwise(rng, x, new):
    if rng.random() < 0.4:
        return rng.choice([torch.relu, torch.tanh, torch.sigmoid, torch.neg, F.gelu, F.hardswish, torch.sin]), []
    shape = [size if rng.random() < 0.7 else 1 for size in x.shape]
    if rng.random() < 0.2:
        return (lambda v, w: torch.where(w > 0, v, w.long() * 0.5)), [new(shape)]
    return rng.choice([torch.add, torch.sub, torch.maximum, lambda v, w: v * w / 2]), [new(shape, reuse=True)]


def _reduction(rng, x, new):
    axes, keep = rng.sample(range(x.dim()), rng.randint(1, min(2, x.dim()))), x.dim() < 3 or rng.random() < 0.5

    def losses(v):
        """Unless it is along the rows and has one reader, the log-softmax is stored."""
        scores = v.reshape(-1, v.shape[-1]).log_softmax(int(axes[0] != 1))
        labels = torch.arange(len(scores), device=v.device) % v.shape[-1]
        each = F.nll_loss(scores, labels, reduction="none", ignore_index=1)
        return each if keep else each + scores[:, 0]

    return rng.choice(
        [
            losses,
            lambda v: v.mean(axes, keep),
            lambda v: v.amax(axes, keep),
            lambda v: v - v.mean(axes, True),
            lambda v: v.softmax(axes[0]),
            lambda v: F.layer_norm(v, v.shape[-1:], eps=0.5),
            lambda v: v.sort(axes[0]).values,
            lambda v: v.cumsum(axes[0]) / v.shape[axes[0]],
            lambda v: v.logcumsumexp(axes[0]),  # runs in PyTorch
        ]
    ), []


def _contraction(rng, x, new):
    width, taps, stride = rng.choice(_SIZES), rng.choice((1, 1, 2, 3)), rng.choice((1, 1, 2))
    if x.dim() != 4 or x.shape[1] > 32:
        if x.shape[-1] > 64:
            return _view(rng, x, new)
        return (lambda v, w, b: F.linear(v, w, b) / v.shape[-1]), [new((width, x.shape[-1])), new((width,))]
    channels, pad = x.shape[1], taps // 2
    function, weight = rng.choice(
        [
            (lambda v, w: F.conv2d(v, w, None, stride, pad) / (channels * taps), (width, channels, taps, taps)),
            (lambda v, w: F.conv2d(v, w, None, stride, pad, groups=channels) / taps, (channels, 1, taps, taps)),
            (lambda v, w: F.conv_transpose2d(v, w, None, stride) / channels, (channels, width, taps, taps)),
            (lambda v, w: F.max_pool2d(v, taps, stride, pad) + w, (1,)),
            (lambda v, w: F.avg_pool2d(v, taps, stride, pad, count_include_pad=False) + w, (1,)),
            (lambda v, w: F.interpolate(v, scale_factor=2, mode=("nearest", "bilinear")[stride - 1]) + w, (1,)),
        ]
    )
    return function, [new(weight)]


def _has_distinct_elements(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.element_size()).as_strided(x.shape, x.stride())
    return places.unique().numel() == x.numel()


def _write(rng, x, new, target=None):
    """Into an input, or into an earlier value and so perhaps through a view. The source is always a temporary."""
    axis = rng.randrange(x.dim())
    size = x.shape[axis]
    start, rows = rng.randrange(size), torch.tensor(rng.sample(range(size), rng.randint(1, size)), device=x.device)
    target = new(x.shape, reuse=True, written=True) if target is None else target
    count, lead, include_self = len(rows), (slice(None),) * axis, len(rows) % 2 == 0
    write, others = rng.choice(
        [
            (lambda v, t: t.copy_(v), []),
            (lambda v, t: t.mul_(0.5).add_(v), []),
            (lambda v, t: t.copy_(t.flip(axis) - v), []),
            (lambda v, t: t.copy_(t.roll(1, axis)), []),
            (lambda v, t: t.sub_(t.mean(axis, True)), []),
            (lambda v, t: t.narrow(axis, start, size - start).copy_(v.narrow(axis, 0, size - start)), []),
            (lambda v, t: t.narrow(axis, 0, size - start).copy_(t.narrow(axis, start, size - start) * 1), []),
            (lambda v, t: t.select(axis, start).zero_(), []),
            (lambda v, t: t[(*lead, slice(start, None, 2))].neg_(), []),
            (lambda v, t, at: t.index_copy_(axis, at, v.narrow(axis, 0, count)), [rows]),
            (lambda v, t, at: t.index_add_(axis, at, v.narrow(axis, 0, count)), [rows]),
            (lambda v, t, at: t.__setitem__((*lead, at), t.narrow(axis, 0, count) + 1), [rows]),
            (lambda v, t, at: t.__setitem__((*lead, (at + 1) % size), v.mean(axis, True)), [rows]),
            (lambda v, t, at: t.index_add_(axis, at, v.softmax(-1).narrow(axis, 0, count)), [rows]),
            (lambda v, t: t.scatter_reduce_(axis, (v > 0) * start, v, "amax", include_self=include_self), []),
        ]
    )
    result = rng.choice([lambda old, t: old, lambda old, t: t, lambda old, t: old + t, lambda old, t: t[..., -1:]])

    def step(v, t, *rest):
        old = t + v
        write(v * 1, t, *rest)
        return result(old, t)

    return step, [target, *map(new, others)]


def _carry(rng, x, new):
    """State that goes through an op that moves data, and is then overwritten, as a streaming conv's tail is."""
    state = new(x.shape, reuse=rng.random() < 0.3, written=True)
    move, operands = rng.choice([_view, _movement, _join, _join, _join, _reduction, _contraction])(rng, x, new)
    write, (_, *others) = _write(rng, x, new, state)
    keep, feeds_back = rng.choice([torch.clone, torch.Tensor.contiguous, torch.relu]), rng.random() < 0.4

    def step(v, t, *rest):
        moved = keep(move(t, *rest[: len(operands)]))
        if feeds_back and moved.shape != t.shape and moved.numel() > t.numel():
            t.copy_(moved.flatten()[-t.numel() :].view(t.shape).clone())
        else:
            write(v, t, *rest[len(operands) :])
        return moved

    return step, [state, *operands, *others]


def _attention(rng, x, new):
    """x gives the queries. Flex attention's score looks up a table; the other form gathers a paged cache."""
    width, pages, size = math.gcd(x.numel(), rng.choice((4, 6, 16))), rng.randint(1, 4), rng.choice((1, 3, 8))
    heads = math.gcd(x.numel() // width, 2)
    queries, reach = x.numel() // width // heads, rng.randint(1, 20)

    def flex(v, keys, values, bias):
        query = v.reshape(1, heads, queries, width)
        return flex_attention(query, keys, values, lambda s, b, h, q, k: s / 8 + bias[k], blocks, enable_gqa=True)

    def paged(v, keys, values, table):
        keys, values = (pool[table].flatten(1, 2)[:, None].expand(-1, heads, -1, -1) for pool in (keys, values))
        return F.scaled_dot_product_attention(v.reshape(1, heads, queries, width), keys, values, scale=0.1)

    if rng.random() < 0.5:
        table = torch.tensor([[rng.randrange(-5, 5) for _ in range(pages)]], device=x.device)
        return paged, [new((5, size, width)), new((5, size, width)), new(table)]
    lengths = queries, pages * size
    blocks = create_block_mask(lambda b, h, q, k: q - k < reach, 1, 1, *lengths, x.device, BLOCK_SIZE=8)
    return flex, [new((1, 1, lengths[1], width)), new((1, 1, lengths[1], 5)), new(lengths[1:], reuse=True)]


def _filled(x, shape):
    """x itself if it has the shape, else its elements over and over."""
    count = math.prod(shape)
    return x if x.shape == tuple(shape) else x.flatten().repeat(-(-count // x.numel()))[:count].view(shape)


def _meanwhile(rng):
    """What happens between a product's two halves: nothing, or a write to the operand that the first half read."""
    return rng.choice([lambda t: t] * 3 + [torch.Tensor.neg_, lambda t: t[-1].zero_(), lambda t: t.copy_(t.flip(0))])


def _summed_product(rng, x, new):
    """A matmul as a broadcast product and a mean, or nearly one."""
    sides = [rng.choice((16, 16, 17, 17, 20, 3)) for _ in range(3)]
    batch, (rows, depth) = (
        rng.choice([(), (), (1,), (2,)]),
        x.shape if x.dim() == 2 and min(x.shape) > 15 else sides[:2],
    )
    order = rng.sample(range(len(batch) + 3), len(batch) + 3)
    axis, write = order.index(len(order) - rng.choice((1, 1, 1, 1, 1, 2))), _meanwhile(rng)
    finish = rng.choice(
        [lambda p: p.mean(axis)] * 4
        + [
            lambda p: p.sum(axis, True) / depth,
            lambda p: p.mean(axis) + p.amax(axis),
            lambda p: (p - p.mean(axis, True)).amax(axis),
            lambda p: p.narrow(axis, 1, p.shape[axis] - 1).mean(axis),
            lambda p: p.relu().mean(axis),
        ]
    )

    def step(v, w):
        product = _filled(v, (rows, depth))[:, None] * w.unsqueeze(-3)
        write(w)
        return finish(product.permute(order))

    return step, [new((*batch, sides[2], depth), reuse=True, written=True)]


def _gathered_product(rng, x, new):
    """Rows that pick their weights from a pool, or nearly that."""
    rows, groups, depth, columns = rng.choice((1, 2, 5, 17)), rng.choice((1, 3, 8)), rng.choice((32, 33)), 32
    ids = torch.tensor([rng.randrange(-groups, groups) for _ in range(rows)], device=x.device)
    write, writes_ids = _meanwhile(rng), rng.random() < 0.3
    gather = rng.choice(
        [lambda pool, at: pool[at]] * 3
        + [
            lambda pool, at: pool[at[:1]].expand(rows, -1, -1),
            lambda pool, at: pool.index_select(0, (at + 1) % groups)[:, 1:],
            lambda pool, at: F.embedding(at % groups, pool.flatten(1)).view(rows, columns + 1, depth),
            lambda pool, at: pool[at] * pool[at, :1] / 2,
            lambda pool, at: pool[at].flip(1),
        ]
    )
    multiply = rng.choice(
        [
            lambda v, w: torch.bmm(w, v[..., None]),
            lambda v, w: (v[:, None] @ w.mT).relu(),
            lambda v, w: torch.baddbmm(w[:, None, :, 0], v[:, None], w.mT),
            lambda v, w: torch.bmm(torch.bmm(w, v[..., None]).mT / depth, w),
            lambda v, w: torch.bmm(w, torch.stack([v, -v], 2)),
        ]
    )

    def step(v, pool, at):
        weights = gather(pool, at)
        write(at if writes_ids and write is not torch.Tensor.neg_ else pool)
        return multiply(_filled(v, (rows, depth)), weights) / depth

    return step, [new((groups, columns + 1, depth), reuse=True, written=True), new(ids)]


def _summed_convs(rng, x, new):
    """A residual block's last conv and its shortcut, or nearly that."""
    stride, write = rng.choice((1, 1, 2)), _meanwhile(rng)
    join = rng.choice(
        [
            lambda a, b, scale: (a * scale + b).relu(),
            lambda a, b, scale: (a + 1) * scale + b * scale.flip(0),
            lambda a, b, scale: a + b,
            lambda a, b, scale: a * b + scale,
            lambda a, b, scale: a + b.abs(),
            lambda a, b, scale: a * scale[:2].view(2, 1, 1, 1) + b,
            lambda a, b, scale: (a + b).relu() - a,
        ]
    )

    def step(v, image, weight, scale):
        shortcut = F.conv2d(image, weight[0], stride=stride) * 0.25
        write(image)
        return join(F.conv2d(_filled(v, (2, 4, 4 // stride, 4 // stride)), weight[1]) * 0.25, shortcut, scale)

    return step, [new((2, 4, 4, 4), reuse=True, written=True), new((2, 8, 4, 1, 1)), new((8, 1, 1))]


def _scattered_rows(rng, x, new):
    """A graph's messages summed into its nodes, whose features may be overwritten before or by the sum's reader."""
    nodes, write = 5, _meanwhile(rng)
    edges = torch.tensor([[rng.choice((0, rng.randrange(nodes))) for _ in range(150)] for _ in "st"], device=x.device)
    start = rng.choice([lambda v, t: torch.zeros_like(t), lambda v, t: v * 2, lambda v, t: t.flip(0)])
    finish = rng.choice(
        [
            lambda sums, t: (sums / 64).tanh() + t,
            lambda sums, t: t.copy_(sums / 64),
            lambda sums, t: (sums - sums.flip(0)) / 64,
            lambda sums, t: sums.T.contiguous() / 64,
            lambda sums, t: sums.mean(1) / 64,
        ]
    )

    def step(v, features, edges):
        sums = start(_filled(v, features.shape), features).index_add(0, edges[1], features[edges[0]])
        write(features)
        return finish(sums, features)

    return step, [new((nodes, 16), reuse=True, written=True), new(edges)]


def _row_statistics(rng, x, new):
    """Two reductions of one matrix, which may be overwritten between them."""
    write = _meanwhile(rng)
    second = rng.choice(
        [
            lambda t, top: (t - top).exp().sum(1, True) + top,
            lambda t, top: t.mean(1, True) - top,
            lambda t, top: t.argmax(1, True) * top,
            lambda t, top: (t - top.flip(0)).mean(1, True),
            lambda t, top: (t - top.T).mean(1, True),
            lambda t, top: t.mean(0, True) + top,
        ]
    )

    def step(v, matrix):
        top = (matrix + _filled(v, (8, 1))).amax(1, True)
        write(matrix)
        return second(matrix, top)

    return step, [new((8, 8), reuse=True, written=True)]


PURE = [_view] * 3 + [_pointwise] * 3 + [_movement, _join, _reduction, _contraction]
ATTENDING = [*PURE, *[_attention] * 5]
WRITING = [*PURE, *[_write] * 5]
STATEFUL = [*PURE, *[_write] * 2, *[_carry] * 5]
MULTIPLYING = [*PURE, _write, _carry, *[_summed_product, _gathered_product] * 4]
SUMMING = [*PURE, _write, *[_summed_convs, _scattered_rows, _row_statistics] * 4]


def random_program(seed, device, length=8, kinds=PURE):
    """A function, and its inputs."""
    rng = random.Random(seed)
    values, given, steps = [], [], []

    def new(what, reuse=False, written=False):
        same = [
            n for n, value in enumerate(values) if reuse and value.shape == tuple(what) and value.is_floating_point()
        ]
        same = [n for n in same if not written or _has_distinct_elements(values[n])]
        if same and rng.random() < 0.7:
            return rng.choice(same)
        given.append(len(values))
        values.append(what if isinstance(what, torch.Tensor) else _strided(rng, what, device))
        if written and not _has_distinct_elements(values[-1]):
            values[-1] = values[-1].contiguous()
        return given[-1]

    shape = [rng.choice(_SIZES) for _ in range(rng.choice((1, 2, 3, 4, 4)))]
    chain = [new([min(size, 8) for size in shape] if math.prod(shape) > _LARGEST else shape)]
    while len(steps) < length:
        source = chain[-1] if rng.random() < 0.8 else rng.choice(chain)
        kind = rng.choice(kinds)
        function, others = kind(rng, values[source], new)
        result = function(values[source], *(values[n] for n in others))
        if result.numel() <= _LARGEST and result.dim() <= 5:
            chain.append(len(values))
            steps.append((len(values), function, (source, *others)))
            values.append(result)
    wanted = sorted({chain[-1], *rng.sample(chain[1:], rng.randrange(3))})

    def program(*inputs):
        known = dict(zip(given, inputs, strict=True))
        for number, function, operands in steps:
            known[number] = function(*(known[n] for n in operands))
        return [known[n] for n in wanted]

    return program, [values[n] for n in given]


def traced(program, inputs):
    return make_fx(torch.func.functionalize(program), tracing_mode="fake")(*inputs)
