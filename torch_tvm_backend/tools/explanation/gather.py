"""Puts the compiler's choices and the measured times together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...cache.records import Trial
from ...compat.torch_internals import uncompiled
from ...dispatch.candidates import offered, shortlist
from ...dispatch.choose import Choice
from ...ir.instances import at, symbols_of
from ...ir.steps import Call, Launch, Loop, Step
from ...kernels.searched import schedules
from ...ops.contraction import Contraction
from ...options import parse_options
from ...passes.memory.schedule import may_be_captured
from ...passes.memory.weights import is_weight_step
from ...toolchain.builds import KernelStore, kernel_store
from ...toolchain.machine import target_for
from ..models.blueprint import KeywordCall
from ..models.training import Training
from .advice import advise
from .call_times import time_call
from .dump import dump_program
from .report import Explanation, Op, RunnerUp
from .roofline import roofline_us
from .step_times import StepClock, profile_steps
from .timeline import Measured, overheads
from .trace import Compiler, GraphRun, traced


def gather(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    dump: Path | None,
    how_to_tune: str = "torch_tvm_backend.warmup(model, inputs)",
    *,
    keywords: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Explanation:
    chosen, original = parse_options(options), uncompiled(model)

    def call_with(compiler: Compiler) -> Callable[[], object]:
        if isinstance(original, Training):
            original.use(compiler(original.loss))
            return partial(original.step, *inputs)
        return partial(compiler(original), *inputs, **keywords or {})

    modules = _module_names(original)
    with torch.set_grad_enabled(train), traced(call_with, options) as trace:
        programs = [run.compilation.program for run in trace.runs]
        gpus = (program.main.device for program in programs if program.main.device.type == "cuda")
        device = next(gpus, torch.device("cpu"))
        stores = [kernel_store(chosen.cache_dir, target_for(program.main.device)) for program in programs]
        built = list(zip(trace.runs, stores, strict=True))
        clocks = [StepClock(run.compilation, kernels.load) for run, kernels in built if not run.on_gpu]
        eager = trace.call if isinstance(original, Training) else call_with(lambda function: function)
        times = time_call(trace, eager, device, clocks)
        refusals = [program.capture_refusal for program in programs if program.capture_refusal]
        facts = Explanation(
            device=target_for(device).name,
            on_gpu=device.type == "cuda",
            call_us=times.call_us,
            host_us=times.host_us,
            eager_us=times.eager_us,
            graphs=len(programs),
            cuda_graphs=sum(bool(program.replays) for program in programs),
            graph_breaks=trace.graph_breaks,
            refused_captures=refusals,
            failures=[text for text in trace.warnings if not any(refusal in text for refusal in refusals)],
            training=train,
            sizes=trace.sizes,
        )
        in_ops: set[str] = set()
        for number, (run, kernels) in enumerate(built):
            if run.on_gpu:
                step_us, launched = profile_steps(run.compilation, run.args, run.sizes, kernels.load)
                in_ops |= launched
            else:
                step_us = {step: times.parts.steps.get(step, 0) / run.calls for step in run.compilation.graph.steps}
            with torch.no_grad():
                _add_ops(facts, run, step_us, kernels, modules)
            if dump is not None:
                dump_program(run.compilation, kernels, dump, f"graph{number}")
        measured = Measured(facts.call_us, facts.total_us, times.parts.host)
        facts.overheads = overheads(measured, trace.call, device, in_ops)
    facts.advice = advise(facts, chosen, how_to_tune)
    if dump is not None and programs:
        lines = (f"{name}\t{' '.join(op.modules)}\t{op.summary}\n" for op in facts.ops for name in op.kernel_names)
        (dump / "kernels.tsv").write_text("".join(lines))
    return facts


def _module_names(model: object) -> set[str] | None:
    """The names of the modules in the user's model, without the wrappers that the command line puts around it."""
    model = model.loss.model if isinstance(model, Training) else model
    model = model.module if isinstance(model, KeywordCall) else model
    return {name for name, _ in model.named_modules()} if isinstance(model, torch.nn.Module) else None


def _add_ops(
    facts: Explanation,
    run: GraphRun,
    times: Mapping[Step, float],
    kernels: KernelStore,
    modules: Collection[str] | None,
) -> None:
    owners = {step: choice for choice in run.compilation.choices for step in choice.steps}
    parts: dict[Step, tuple[Choice, list[Step]]] = {}
    for step in run.compilation.graph.steps:
        if is_weight_step(step):
            facts.weights_us += times.get(step, 0) * run.calls
        else:
            choice = owners.get(step) or Choice(step, [step], "support")  # `verify` adds steps of its own
            parts.setdefault(choice.step, (choice, []))[1].append(step)
    for choice, steps in parts.values():
        names = tuple(kernels.job(step).name for step in steps if isinstance(step, Launch))
        op = _op(choice, steps, sum(times[step] for step in steps) if times else None, names, run)
        own_names = filter(None, (users_name(path, modules) for path in op.modules))
        facts.ops.append(replace(op, modules=tuple(dict.fromkeys(own_names))))


def users_name(path: str, modules: Collection[str] | None) -> str:
    """Dynamo's path to a module starts at whichever local or global it found it in. The user's starts at the model."""
    parts = path.replace("[", ".").replace("]", "").split(".")
    tails = [".".join(parts[start:]) for start in range(len(parts))]
    if own := next((tail for tail in tails if tail in (modules or ())), None):
        return own
    for tail in tails:  # after a graph break, the path starts at a submodule
        if len(matches := [name for name in modules or () if name.endswith(f".{tail}")]) == 1:
            return matches[0]
    return ".".join(part for part in parts if part not in ("G", "L") and not part.startswith("__"))


def _op(choice: Choice, steps: list[Step], us: float | None, names: tuple[str, ...], run: GraphRun) -> Op:
    step, winner, device = choice.step, choice.winner, run.compilation.program.main.device
    others = [
        RunnerUp(_kernel(trial), trial.us, 0 if run.compilation.options.freeze else trial.weights_us)
        for trial in choice.trials
        if trial != winner and trial.us is not None and not trial.error
    ]
    point = dict(zip(run.compilation.graph.symbols, run.sizes, strict=True))
    sized = at(step, point) if point else step
    untimed = winner is not None and winner.us is None
    return Op(
        modules=tuple(dict.fromkeys(origin.module for origin in step.origins if origin.module)),
        summary=sized.summary(),
        kernel=_kernel(winner) if winner else getattr(step, "name", ""),
        reason="support" if isinstance(step, Call) and not step.fallback_reason else choice.reason,
        us=us,
        calls=run.calls,
        race_us=winner.us if winner else None,
        raced_at_this_size=not point or not symbols_of(step),
        runners_up=tuple(sorted(others, key=lambda other: other.us + other.weights_us)),
        roofline_us=roofline_us(sized, device),
        fallback_reason=step.fallback_reason if isinstance(step, Call) else "",
        source=next((origin.source for origin in step.origins if origin.source), ""),
        kernel_names=names,
        untuned=untimed and len(shortlist(offered(step, target_for(device)), "quick")) > 1,
        float32_products=isinstance(step, Contraction) and step.x.dtype == "float32",
        outside_cuda_graph=device.type == "cuda" and not all(map(may_be_captured, steps)),
        only_copies=isinstance(step, Loop) and step.is_copy,
    )


def _kernel(trial: Trial) -> str:
    def setting(name: str, value: Any) -> str:
        if isinstance(value, str):
            return value
        return f"{name}={'x'.join(map(str, value)) if isinstance(value, list) else value}"

    if trial.family == schedules.NAME:  # its config is a whole schedule
        return trial.family
    return " ".join([trial.family, *(setting(*item) for item in trial.config.items())])
