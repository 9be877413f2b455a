"""From the rounds' times to speed-ups."""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from torch_tvm_backend.tools.bench.contenders import PEER_BACKENDS
from torch_tvm_backend.tools.bench.results import ModelResult, Results

MIN_ROUNDS = 4
"""Fewer rounds cannot give a 95% interval."""


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


def ratio_of_medians(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The ratio, with the 95% Mann-Whitney interval, which assumes no distribution and shrugs off an outlier."""
    pairs = sorted(above / below for above in numerators for below in denominators)
    deviation = math.sqrt(len(pairs) * (len(numerators) + len(denominators) + 1) / 12)
    rank = max(1, math.floor(len(pairs) / 2 - 1.96 * deviation + 0.5))
    value = median(numerators) / median(denominators)
    return Ratio(value, min(value, pairs[rank - 1]), max(value, pairs[-rank]))


def rank_contenders(model: ModelResult) -> None:
    """Fill in the medians, the best peer, and each correct contender's speed-up over it."""
    for contender in model.contenders:
        contender.median_ms = median(contender.round_ms) if contender.round_ms else None
    correct = [contender for contender in model.contenders if contender.status == "ok" and contender.round_ms]
    if any(contender.backend in PEER_BACKENDS for contender in model.contenders):
        peers = [contender for contender in correct if contender.backend in PEER_BACKENDS]
    else:
        peers = [contender for contender in correct if contender is model.contenders[0]]
    if not peers:
        return
    best = min(peers, key=lambda peer: median(peer.round_ms))
    model.best_peer = best.name
    for contender in correct:
        ratio = ratio_of_medians(best.round_ms, contender.round_ms)
        contender.speedup = ratio.value
        contender.speedup_interval = None if contender is best else [ratio.low, ratio.high]


def mean_speedup(results: Results, name: str) -> tuple[float | None, int]:
    """A contender's geometric-mean speed-up, and the number of models that it covers."""
    speedups = [entry.speedup for model in results.models if (entry := model.contender(name)) and entry.speedup]
    return geometric_mean(speedups) if speedups else None, len(speedups)
