"""One generation of MetaSchedule's evolutionary search. The caller measures, and keeps the history."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ...cache.legacy import AXES, Tiles
from ...compat.tvm_internals import register_tensor_intrinsics, tune_context
from ...ir.canonical import canonical
from ...ir.steps import Loop
from ...ir.target import Feature, Target
from ...kernels.codegen.scheduled import has_global_temporary, tvm_target
from ...kernels.family import Config, largest_divisor
from ...kernels.searched import schedules, traces
from ...ops.contraction import Contraction, Conv
from ...toolchain.build_pool import worker_count

_LEAST_HISTORY = 6  # with fewer measurements, a model would only repeat their accidents
_DRAWS = 8  # most random GPU schedules are invalid, so a small population may well come out empty
_RIDGE = 5.0
_CPU_DECISIONS = {"SampleCategorical": 2, "SampleComputeLocation": -1}  # unroll 64 steps, and pad beforehand

Predictor = Callable[[Any], Any]


def fit(features: Any, scores: Any) -> Predictor:
    """Boosted trees if xgboost is installed, else ridge regression."""
    try:
        import xgboost
    except ImportError:
        mean, spread = features.mean(0), features.std(0) + 0.1
        known = (features - mean) / spread
        gram = known @ known.T + _RIDGE * np.eye(len(known))
        weights = known.T @ np.linalg.solve(gram, scores - scores.mean())
        return lambda rows: np.clip((rows - mean) / spread, -3, 3) @ weights + scores.mean()
    settings = {"max_depth": 4, "eta": 0.2, "colsample_bytree": 0.5, "nthread": 1, "verbosity": 0}
    trees = xgboost.train(settings, xgboost.DMatrix(features, scores), num_boost_round=40)
    return lambda rows: trees.predict(xgboost.DMatrix(rows))


def _features(context: Any, candidates: Sequence[Any]) -> Any:
    """MetaSchedule describes each store of a schedule. This is the greatest and the mean of each figure."""
    stores = [each.numpy() for each in ms.feature_extractor.PerStoreFeature().extract_from(context, candidates)]
    return np.nan_to_num([np.concatenate([each.max(0), each.mean(0)]) for each in stores])


@derived_object
class _CostModel(ms.cost_model.PyCostModel):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(self, context: Any, candidates: Sequence[Any]) -> Any:
        return np.maximum(self._predictor(_features(context, candidates)), 1e-3).astype("float64")


def _context(module: Any, target: Target, tensor_cores: bool, count: int) -> Any:
    kind = "cuda-tensorcore" if tensor_cores else "cuda" if target.is_gpu else "llvm"
    if tensor_cores:
        register_tensor_intrinsics()
    space = ms.space_generator.PostOrderApply(
        sch_rules=ms.ScheduleRule.create(kind),
        postprocs=ms.Postproc.create(kind),
        mutator_probs=ms.Mutator.create(kind),
    )
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=6 * count, init_min_unmeasured=count, genetic_num_iters=2, eps_greedy=0.15
    )
    seed = random.SystemRandom().randrange(1, 2**31 - 1)
    return tune_context(module, tvm_target(target), space, strategy, "main", worker_count(), seed, lambda *_: None)


def refit(tiles: Sequence[int], extent: int, levels: int) -> list[int]:
    """The nearest split of `extent` into so many levels. Inner sizes are kept, and surplus outer ones are merged."""
    inner = [*tiles[1:], *[1] * (levels - len(tiles))][1 - levels :]
    sizes: list[int] = []
    for wanted in reversed(inner):
        sizes.insert(0, largest_divisor(extent // math.prod(sizes), wanted))
    return [extent // math.prod(sizes), *sizes]


def _with_tiles(context: Any, module: Any, tiles: Tiles, axes: Sequence[str]) -> Any | None:
    """A schedule with these loop splits, if one is valid on this device. Sums in a local buffer are preferred."""
    spaces = [space.trace.simplified(remove_postproc=True) for space in context.generate_design_space()]
    for trace in sorted(spaces, key=lambda trace: -str(trace).count("reverse_compute_at")) * 3:
        splits = [each for each in trace.insts if each.kind.name == "SamplePerfectTile"]
        if len(splits) != len(axes):
            continue
        decisions: dict[Any, Any] = {}
        for split, axis in zip(splits, axes, strict=True):
            sampled = [int(size) for size in trace.get_decision(split)]
            decisions[split] = refit(tiles.get(axis, [1]), math.prod(sampled), len(sampled))
        for each in () if context.target.kind.name == "cuda" else trace.insts:
            if each.kind.name in _CPU_DECISIONS:
                decisions[each] = _CPU_DECISIONS[each.kind.name]
        schedule = s_tir.Schedule(module, error_render_level="none")
        with contextlib.suppress(Exception):  # such as a tile too large for this device
            s_tir.schedule.Trace(trace.insts, decisions).apply_to_schedule(schedule, remove_postproc=True)
            schedule.enter_postproc()
            if all(postproc.apply(schedule) for postproc in context.space_generator.postprocs):
                return schedule
    return None


def _register_tiles(step: Contraction, target: Target) -> list[Tiles]:
    """Sums that fill a CPU's vector registers. Random schedules come near these only after hundreds of trials."""
    lanes, registers = target.vector_bytes // 4, 28 if target.vector_bytes == 64 else 14
    shape = step.epilogue.shape
    height, width, columns = (*shape[2:], shape[1]) if isinstance(step, Conv) else (1, *shape[1:])
    found = []
    for vectors in (2, 1, 4):
        across = largest_divisor(width, rows := registers // vectors)
        down = largest_divisor(height, rows // across)
        if columns % (vectors * lanes) == 0:
            for band in dict.fromkeys((1, height // down)):  # the rows that pass while one panel of weights is cached
                pixels = {"y": [1, band, 1, down], "x": [1, width // across, 1, across]}
                found.append({**pixels, "column": [1, 1, 1, vectors * lanes], "channel": [1, 4096]})
    return found


def propose(
    step: Contraction | Loop,
    target: Target,
    history: Sequence[tuple[Config, float]],
    count: int,
    tiles: Tiles | None = None,
) -> list[Config]:
    """About `count` new schedules, given earlier ones and their times. Old tile sizes come first."""
    module, _ = schedules.unscheduled(canonical(schedules.split(step)[1]).step)
    tensor_cores = target.has(Feature.MMA_FLOAT16) and isinstance(step, Contraction) and step.x.dtype == "float16"
    context = _context(module, target, tensor_cores, count)
    database, arguments = ms.database.MemoryDatabase(), ms.arg_info.ArgInfo.from_prim_func(module["main"])
    workload, measured = database.commit_workload(module), []
    for config, us in history:
        schedule = traces.replay(config["trace"], module)
        database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [us / 1e6], context.target))
        measured.append(ms.MeasureCandidate(schedule, arguments))
    model = ms.cost_model.RandomModel()
    if len(history) >= _LEAST_HISTORY:
        times = np.array([us for _, us in history])
        model = _CostModel(fit(_features(context, measured), times.min() / times))
    axes = AXES if isinstance(step, Conv) else ("image", "x", "column", "channel")
    seeds = [tiles] if tiles else []
    seeds += [] if history or target.is_gpu or isinstance(step, Loop) else _register_tiles(step, target)[:count]
    plain = _context(module, target, False, count)
    proposals = [each for seed in seeds if (each := _with_tiles(plain, module, seed, axes)) is not None]
    spaces = context.generate_design_space()
    spaces = [space for space in spaces if not (target.is_gpu and has_global_temporary(space.mod["main"]))]
    if spaces and (history or len(proposals) < min(count, 2)):
        context.pre_tuning(_DRAWS * count, count, spaces, database=database, cost_model=model)
        draws = (context.generate_measure_candidates() for _ in range(_DRAWS))
        proposals += [candidate.sch for candidate in next(filter(None, draws), ())]
    configs = [{"trace": traces.to_json(schedule.trace)} for schedule in proposals]
    return [config for config in configs if schedules.is_valid(config)]
