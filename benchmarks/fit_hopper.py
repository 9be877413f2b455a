"""Fits the constants behind the Hopper template's estimate to the timings in tuning records. It needs no GPU.

python benchmarks/fit_hopper.py [WORKLOAD ...] [--cache FOLDER]

Shipped records hold only each op's fastest trials. For a fit that is worth keeping, first run `torch-tvm warmup` on the
card, with TORCH_TVM_SHIPPED_RECORDS=0, and name its cache.
"""

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from torch_tvm_backend.cache import inventory
from torch_tvm_backend.cache.files import digest
from torch_tvm_backend.cache.store import all_shipped_records
from torch_tvm_backend.ir.canonical import canonical
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.kernels.gemm.implicit import as_gemms
from torch_tvm_backend.kernels.gemm.sm90.tiling import ConvTiling, Costs
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.ops.contraction import Contraction
from torch_tvm_backend.stages import run_passes
from torch_tvm_backend.tools import models

H200 = Target("cuda", "NVIDIA H200", "sm_90", 132, 232448)
CYCLES_PER_US = 1755
STEPS = (1.5, 1.2, 1.05)


def products(name):
    """A workload's convs and matmuls, by the key of their records."""
    model = models.load(name, device="cpu")
    weights = dict([*model.module.named_parameters(), *model.module.named_buffers()])

    def run(*tensors):
        named = dict(zip(weights, tensors, strict=False))
        return tree_leaves(torch.func.functional_call(model.module, named, tensors[len(weights) :]))

    with torch.no_grad():
        module = make_fx(torch.func.functionalize(run), tracing_mode="fake")(*weights.values(), *model.inputs)
    graph = lower(module, Settings(torch.device("cpu"), conv_tf32=True), range(len(weights)))
    run_passes(graph, torch.device("cpu"), H200, freeze=True)
    forms = (canonical(step) for step in graph.steps if isinstance(step, Contraction))
    return {digest(form.text): form.step for form in forms}


def timed_tilings(ops, records):
    """For each op that is one launch: its tilings, with their cycles."""
    races = defaultdict(list)
    for record in (each for each in records if each.op in ops and each.device == H200.name):
        gemms = as_gemms(ops[record.op], [])
        for trial in record.trials if len(gemms) == 1 else ():
            if trial.family == "hopper" and trial.us:
                races[record.op].append((ConvTiling(gemms[0], H200, **trial.config), trial.us * CYCLES_PER_US))
    return list(races.values())


def spread(races, costs):
    """The root mean square of the estimates' logarithmic errors."""
    errors = (math.log(tiling.estimate(costs) / cycles) for race in races for tiling, cycles in race)
    return math.sqrt(statistics.fmean(error**2 for error in errors))


def regret(races, costs):
    """How much slower the tiling with the best estimate is than the fastest, as a geometric mean."""
    chosen = ((min(race, key=lambda pair: pair[0].estimate(costs))[1], race) for race in races)
    return statistics.geometric_mean(cycles / min(other for _, other in race) for cycles, race in chosen) - 1


def fitted(races):
    """By coordinate descent."""
    costs = Costs()
    for step in STEPS:
        for name in Costs._fields * 3:
            nearby = (costs._replace(**{name: getattr(costs, name) * factor}) for factor in (1, step, 1 / step))
            costs = min(nearby, key=lambda each: spread(races, each))
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["unet_fp16_b1", "resnet50_fp16_b1", "resnet50_fp16_b64"])
    parser.add_argument("--cache", type=Path, help="a cache whose records take the place of the shipped ones")
    given = parser.parse_args()
    ops = {key: step for name in given.workloads for key, step in products(name).items()}
    races = timed_tilings(ops, inventory.records(given.cache) if given.cache else all_shipped_records())
    if not races:
        parser.error(f"no record has timings of these workloads from an {H200.name}")
    print(f"{sum(map(len, races))} timings of {len(races)} ops")
    for name, costs in (("now", Costs()), ("fitted", fitted(races))):
        print(f"{name}: off by {spread(races, costs):.1%}; the first choice is {regret(races, costs):.1%} slower")
        print(f"  {', '.join(f'{field}={value:.3g}' for field, value in costs._asdict().items())}")


if __name__ == "__main__":
    main()
