"""Puts the compiler's choices and the measured times together."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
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
from ..models.blueprint import KeywordCall, split_inputs
from ..models.training import Training
from .advice import advise
from .call_times import gpu_overheads, time_call
from .dump import dump_program
from .report import Explanation, Op, RunnerUp
from .roofline import roofline_us
from .step_times import StepClock, profile_device, profile_steps
from .trace import GraphRun, Trace, graph_breaks


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
    train: bool = False,
    **keywords: Any,
) -> Explanation:
    """Compile `model` with the backend's `options`, and time each op on `inputs`. Print the result to read it.

    Inputs may also be given by name, or as one mapping such as a tokenizer's. Axes that are marked as dynamic are
    compiled so. With `train`, gradients are on, and `model` is a function that takes a whole training step. It is
    called many times. `dump` names a folder for the Relax, TIR and CUDA source. Like `torch._dynamo.explain`, this
    resets Dynamo, so other functions compile again.
    """
    inputs, keywords = split_inputs(model, inputs, keywords)
    return gather(uncompiled(model), inputs, keywords, options or {}, None if dump is None else Path(dump), train)


def gather(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
    dump: Path | None,
    train: bool,
    how_to_tune: str = "torch_tvm_backend.warmup(model, inputs)",
) -> Explanation:
    chosen, trace = parse_options(options), Trace(options)
    with torch.set_grad_enabled(train), contextlib.ExitStack() as on_exit:
        torch.compiler.reset()  # what Dynamo has cached would not be compiled again, and so not be observed
        on_exit.callback(torch.compiler.reset)
        if isinstance(model, Training):
            model.use(trace.compile(model.loss))
            call = eager = partial(model.step, *inputs)
        else:
            call, eager = (partial(each, *inputs, **keywords) for each in (trace.compile(model), model))
        runs, warnings = trace.record(call)
        programs = [run.compilation.program for run in runs]
        device = next((run.device for run in runs if run.device.type == "cuda"), torch.device("cpu"))
        built = [(run, kernel_store(chosen.cache_dir, target_for(run.device))) for run in runs]
        clocks = [StepClock(run.compilation, kernels.load) for run, kernels in built if run.device.type == "cpu"]
        typical, eager_us = time_call(call, eager, trace.graph_spans, device, clocks)
        refusals = [program.capture_refusal for program in programs if program.capture_refusal]
        facts = Explanation(
            device=target_for(device).name,
            on_gpu=device.type == "cuda",
            call_us=typical.call,
            eager_us=eager_us,
            overheads=typical.host,
            graphs=len(programs),
            cuda_graphs=sum(bool(program.replays) for program in programs),
            graph_breaks=graph_breaks(),
            refused_captures=refusals,
            failures=[text for text in warnings if not any(refusal in text for refusal in refusals)],
            training=train,
            sizes=list(dict.fromkeys(trace.describe_sizes(runs))),
        )
        in_ops: set[str] = set()
        for number, (run, kernels) in enumerate(built):
            if run.device.type == "cuda":
                step_us, launched = profile_steps(run.compilation, run.args, run.sizes, kernels.load)
                in_ops |= launched
            else:
                step_us = {step: typical.steps.get(step, 0) / run.calls for step in run.compilation.graph.steps}
            _add_ops(facts, run, step_us, kernels, _module_names(model))
            if dump is not None:
                dump_program(run.compilation, kernels, dump, f"graph{number}")
        if facts.on_gpu:
            facts.overheads = gpu_overheads(typical, facts.total_us, profile_device(call, device), in_ops)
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


@torch.no_grad()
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
        facts.ops.append(_op(choice, steps, sum(times[step] for step in steps) if times else None, names, run, modules))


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


def _op(
    choice: Choice,
    steps: list[Step],
    us: float | None,
    names: tuple[str, ...],
    run: GraphRun,
    modules: Collection[str] | None,
) -> Op:
    step, winner, device = choice.step, choice.winner, run.device
    others = [
        RunnerUp(_kernel(trial), trial.us, 0 if run.compilation.options.freeze else trial.weights_us)
        for trial in choice.trials
        if trial != winner and trial.us is not None and not trial.error
    ]
    sized = at(step, run.symbol_values) if run.sizes else step
    untimed = winner is not None and winner.us is None
    return Op(
        modules=tuple(
            dict.fromkeys(filter(None, (users_name(each.module, modules) for each in step.origins if each.module)))
        ),
        summary=sized.summary(),
        kernel=_kernel(winner) if winner and not choice.fallback else getattr(choice.fallback or step, "name", ""),
        reason="support" if isinstance(step, Call) and not step.fallback_reason else choice.reason,
        us=us,
        calls=run.calls,
        race_us=winner.us if winner else None,
        raced_at_this_size=not run.sizes or not symbols_of(step),
        runners_up=tuple(sorted(others, key=lambda other: other.us + other.weights_us)),
        roofline_us=roofline_us(sized, device),
        fallback_reason=choice.fallback.fallback_reason if choice.fallback else "",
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
