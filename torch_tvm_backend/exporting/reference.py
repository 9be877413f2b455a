"""Eager's results, to which the exported file is held, and the state that only eager could keep."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..deviations import widened
from ..errors import ExportError
from ..executor.trees import Tree
from ..input_errors import summarize
from .grid import Grid, Point
from .padding import BoxCounts, padded
from .snapshots import Snapshot, contents, has_own_memory, memory_of
from .tracing import Example, Traced, flat_inputs, flatten
from .variations import Variations

Tensors = dict[str, torch.Tensor]
_LISTED = 5  # names in a message


@dataclass(frozen=True)
class Trial:
    """A call of each function in turn, from this state."""

    state: Tensors
    calls: Sequence[Example]
    first: int = 0  # the number of the first of those functions


@dataclass(frozen=True)
class Call:
    """Its tensors when it has returned."""

    function: str
    result: Tree
    outputs: Tensors
    inputs: Tensors


@dataclass(frozen=True)
class Outcome:
    calls: list[Call]
    state: Tensors
    before: Outcome | None = None  # the inputs and the state as they were given
    first: int = 0  # as in `Trial`


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_LISTED]) + f" and {len(paths) - _LISTED} more" * (len(paths) > _LISTED)


def _in_float64(models: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """Copies. `double` alone would part a buffer from another holder of it, such as transformers' static cache."""
    models = copy.deepcopy(models)
    for buffer in models[0].buffers():
        if has_own_memory(buffer) and buffer.is_floating_point():
            buffer.data = buffer.data.double()
    models[0].double()
    return models


class Reference:
    """`state` has the tensors that the traces write, and `original` is the model as the user gave it."""

    def __init__(
        self,
        grids: Sequence[Grid],
        original: Snapshot,
        traces: Sequence[Traced],
        state: Tensors,
        mode: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._mode = mode  # in which the model is called
        self._grids, self._original, self.variations = grids, original, Variations(traces)
        self._models, model = [grid.model for grid in grids], grids[0].model  # each holds all the weights and state
        examples = [grid.example for grid in grids]
        self.example = Trial({name: tensor.clone() for name, tensor in state.items()}, examples)
        # A call may give a buffer's name to a new tensor, so state is found by its path, unless it is a global.
        held = {path: memory_of(item) for path, item in contents(model) if has_own_memory(item)}
        paths = {memory: path for path, memory in held.items()} | {held[name]: name for name in state if name in held}
        self._paths = {paths[memory_of(tensor)]: name for name, tensor in state.items() if memory_of(tensor) in paths}
        self._state_paths = {path for path, memory in held.items() if paths[memory] in self._paths}  # with aliases
        self._globals = {name: tensor for name, tensor in state.items() if memory_of(tensor) not in paths}

    def inputs_of(self, number: int, example: Example) -> Tensors:
        return flat_inputs(self._models[number], example)[1]

    def _varied(self, trial: Trial) -> Trial:
        calls = [example.copy() for example in trial.calls]
        for call in enumerate(calls, trial.first):
            for name, tensor in self.inputs_of(*call).items():
                tensor.copy_(self.variations.input(name, tensor))
        state = {name: self.variations.state(name, each) for name, each in trial.state.items()}
        return Trial(state, calls, trial.first)

    def _state_in(self, model: nn.Module) -> Tensors:
        held = dict(contents(model)) if self._paths else {}
        return self._globals | {name: held[path] for path, name in self._paths.items()}

    def _call(self, model: nn.Module, number: int, example: Example) -> Call:
        trees, inputs = flat_inputs(model, example := example.copy())
        grid, boxes = self._grids[number], BoxCounts()
        with self._mode(), boxes if grid.paddings else nullcontext():
            result, outputs = flatten(model(*example.args, **example.kwargs), "output")
        later_trees, later = flat_inputs(model, example)
        if later_trees != trees or any(later[name] is not tensor for name, tensor in inputs.items()):
            cause = "it changes a list or a dict among its arguments"
            raise ExportError(f"cannot export the model, because {cause}; write tensors in place, or return new ones")
        outputs = padded(outputs, grid.paddings, boxes.counts)
        return Call(grid.name, result, {name: tensor.clone() for name, tensor in outputs.items()}, inputs)

    def _continue(self, models: Sequence[nn.Module], trial: Trial) -> Outcome:
        for name, tensor in self._state_in(models[0]).items():
            tensor.copy_(trial.state[name])
        numbered = list(enumerate(trial.calls, trial.first))
        calls = [self._call(models[n], n, example) for n, example in numbered]
        given = [Call(self._grids[n].name, {}, {}, self.inputs_of(n, example)) for n, example in numbered]
        state = {name: tensor.clone() for name, tensor in self._state_in(models[0]).items()}
        return Outcome(calls, state, Outcome(given, trial.state, first=trial.first), trial.first)

    def _restore(self) -> None:
        self._original.restore(parameters=False)
        for name, tensor in self._state_in(self._models[0]).items():
            tensor.copy_(self.example.state[name])

    def run(self, trial: Trial) -> Outcome:
        try:
            return self._continue(self._models, trial)
        finally:
            self._restore()

    def run_in_float64(self, trial: Trial) -> Outcome | None:
        calls = tree_map_only(torch.Tensor, widened, trial.calls)
        try:
            return self._continue(_in_float64(self._models), replace(trial, calls=calls))
        except Exception:  # eager's own results then decide
            return None
        finally:
            self._restore()

    def _run_either(self, varied: Trial, plain: Trial) -> tuple[Trial, Outcome]:
        """If the model refuses the new values, it gets the example's own."""
        try:
            return varied, self.run(varied)
        except ExportError:
            raise
        except Exception:
            return plain, self.run(plain)

    def varied_run(self) -> tuple[Trial, Outcome]:
        return self._run_either(self._varied(self.example), self.example)

    def resized_run(self, number: int, grid: Grid, point: Point) -> tuple[Trial, Outcome]:
        """One function, at other sizes.

        Where indices have to be repeated, so is everything else: a scatter may store any one of the values for a place.
        """
        plain = Trial(self.example.state, [grid.example_at(point)], number)
        grown = (name for name, x in grid.inputs.items() if any(map(operator.gt, grid.shape_at(name, point), x.shape)))
        if any(map(self.variations.keeps, grown)):
            varied = self._varied(replace(plain, calls=[grid.example]))
            varied = replace(varied, calls=[grid.example_at(point, varied.calls[0])])
        else:
            varied = self._varied(plain)
        try:
            return self._run_either(varied, plain)
        except ExportError:
            raise
        except Exception as error:
            cause = f"it fails in eager at {grid.describe(point)}, on the example's values cut or repeated to that"
            raise ExportError(f"cannot export the model, because {cause} ({summarize(error)})") from error

    def refuse_untraced_state(
        self,
        agree: Callable[[Outcome, Outcome], bool],
        run: Callable[[], tuple[Trial, Outcome]],
        first: Trial | None = None,
    ) -> None:
        """A call may fill a table once, or keep a result to be looked at, as long as no later call depends on that.

        The earlier calls are `first`, or else another `run`.
        """
        first, (second, fresh) = first or run()[0], run()
        try:
            self._continue(self._models, first)
            if not (changed := [path for path in self._original.changes() if path not in self._paths]):
                return
            parameters = {name for name, _ in self._models[0].named_parameters()}.difference(changed)
            after_one = Snapshot(self._models[0], skipped=parameters)
            self._continue(self._models, first)
            if again := [path for path in after_one.changes() if path not in self._paths]:
                cause = f"each call changes {_listed(again)}"
            elif not agree(self._continue(self._models, second), fresh):
                left = [path for path in changed if path not in self._state_paths] or changed
                cause = f"a call depends on what the one before left in {_listed(left)}"
            else:
                return
        finally:
            self._restore()
            self._original.restore()
        raise ExportError(f"cannot export the model, because {cause}; keep state in buffers, and write them in place")
