"""`torch_tvm_backend.load`."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import platform
import statistics
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import arrays, trees
from .libraries import open_library
from .signatures import Kind, Signature, mismatch, spelled
from .tvm_runtime import ffi, load_runtime

_KNOWN_SIZES = 4096


@dataclass(frozen=True)
class Timings:
    """Seconds for one run, in each repeat."""

    results: tuple[float, ...]
    mean: float
    median: float
    min: float
    max: float
    std: float

    def __str__(self) -> str:
        figures = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in figures)


class _Held(threading.local):
    """The tensors that one thread keeps between calls."""

    def __init__(self) -> None:
        self.inputs: dict[str, arrays.Buffer] = {}
        self.outputs: list[Any] | None = None
        self.uploads: dict[int, arrays.Buffer] = {}  # the GPU's copies of a call's NumPy arrays


class _Locks:
    """The models' locks. A fork waits for all, so that the child inherits no call that is half done."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
        self._own, self._taken = threading.Lock(), contextlib.ExitStack()
        os.register_at_fork(before=self._take, after_in_parent=self._release, after_in_child=self._release)

    def new(self) -> threading.Lock:
        with self._own:
            self._all.add(lock := threading.Lock())
        return lock

    def _take(self) -> None:
        self._own.acquire()
        for lock in self._all:
            self._taken.enter_context(lock)

    def _release(self) -> None:
        self._taken.close()
        self._own.release()


_locks = _Locks()


def _prepare(path: Path, device: str | None, manifest: dict[str, Any]) -> None:
    kind, _, index = (device or manifest["device"]).partition(":")
    if manifest["machine"] != platform.machine():
        raise RuntimeError(f"{path} was exported for {manifest['machine']}, and this CPU is {platform.machine()}")
    if kind != manifest["device"] or not (index or "0").isdigit():
        raise ValueError(f"{path} was exported for {manifest['device']}, and cannot run on {device}")
    load_runtime(kind)


def _without_padding(signature: Signature, outputs: list[Any]) -> list[Any]:
    """On a GPU it waits for any lengths."""
    if not signature.padded:
        return outputs
    lengths = {each["length"]: outputs[each["length"]] for each in signature.padded.values()}
    known = {n: int(arrays.to_numpy(x) if isinstance(x, ffi.Tensor) else x) for n, x in lengths.items()}
    for number, each in signature.padded.items():
        outputs[number] = arrays.head(outputs[number], each["axis"], known[each["length"]])
    return outputs


class Model:
    """An exported model. Threads may share it, and their calls take turns."""

    def __init__(self, path: Path, device: str | None) -> None:
        self._library, self.manifest = open_library(path, functools.partial(_prepare, path, device))
        self._on_gpu, index = self.manifest["device"] == "cuda", (device or "").partition(":")[2]
        self._device = ffi.device("cuda", int(index or 0)) if self._on_gpu else ffi.device("cpu", 0)
        self._vm, self._lock, self._held = self._library.start_vm(self._device), _locks.new(), _Held()
        self._methods: dict[str, list[Signature]] = {}
        for each in (signatures := list(map(Signature, self.manifest["functions"]))):
            self._methods.setdefault(each.method, []).append(each)
        self._method, self._views = "main", dict[str, Model]()
        self._functions = {n: self._vm[n] for each in signatures for n in (each.name, f"{each.name}_into")}
        self._known: dict[tuple[Any, ...], list[Kind]] = {}  # the outputs, by function and inputs
        self.reset()  # which loads the weights, and checks the CPU or the card

    def __getitem__(self, name: str) -> Model:
        """One of several functions, as a model that shares this one's weights and state."""
        if name not in self._methods:
            raise KeyError(f"the model has no function {name!r}; it has {', '.join(self._methods)}")
        if name not in self._views:
            view = copy.copy(self)
            view._method, view._held, view._views = name, _Held(), {}
            self._views.setdefault(name, view)
        return self._views[name]

    @property
    def _signatures(self) -> list[Signature]:
        if self._method not in self._methods:
            raise TypeError(f"choose one of the model's functions: {', '.join(f'model[{n!r}]' for n in self._methods)}")
        return self._methods[self._method]

    def _state_kind(self, name: str) -> Kind:
        if name not in self.manifest["state"]:
            raise KeyError(f"the model has no state {name!r}; it has {', '.join(self.manifest['state']) or 'none'}")
        if "state_tensors" not in self.manifest:
            raise ValueError("this file is from a release that gave no access to state; export the model again")
        entry = self.manifest["state_tensors"][self.manifest["state"].index(name)]
        return entry["dtype"], tuple(entry["shape"])

    def get_state(self, *names: str) -> dict[str, arrays.Array]:
        """Copies of these state tensors, or of all, on the model's device."""
        kinds = {name: self._state_kind(name) for name in names or self.manifest["state"]}
        copies = {name: arrays.Buffer(shape, dtype, self._device) for name, (dtype, shape) in kinds.items()}
        with self._lock:
            for name, each in copies.items():
                self._vm["get_state_into"](name, each.tensor)
        written = arrays.event_on(self._device) if copies else None
        return {name: arrays.Array(each.tensor, written, each) for name, each in copies.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Overwrites the state tensors that it names. After an error none has changed."""
        copies = {}
        for name, array in state.items():
            kind, copies[name] = self._state_kind(name), self._uploaded(array, name, None)
            if (given := (copies[name].tensor.dtype, copies[name].tensor.shape)) != kind:
                raise ValueError(f"the state is ({spelled(name, *kind)}), and was given ({spelled(name, *given)})")
        with self._lock:
            for name, each in copies.items():
                self._vm["set_state"](name, each.tensor)
        if copies:
            arrays.synchronize(self._device)  # before they are freed

    def reset(self) -> None:
        """Gives the state, such as a KV cache, the values that it had when the model was exported."""
        with self._lock, arrays.on_device(self._device):
            self._vm["reset"]()

    def check(self) -> str:
        """Runs the file's sample calls, and raises RuntimeError if they differ from eager's. It resets the state."""
        if not self.manifest.get("samples"):
            raise ValueError("this file holds no sample inputs; only one that was exported with a target does")
        with self._lock, arrays.on_device(self._device):
            return str(self._vm["check"]())

    def _outputs_for(self, signature: Signature, tensors: dict[str, Any]) -> list[Kind] | str:
        """Or why the function does not take these inputs, which may go without saying. The module checks ranges."""
        kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        if not signature.varies or len(kinds) < len(signature.inputs):
            return list(signature.outputs.values()) if kinds == signature.inputs else ""
        if (outputs := self._known.get(key := (signature.name, *kinds.values()))) is None:
            try:
                with self._lock:
                    shapes = self._vm[f"{signature.name}_shapes"](*tensors.values())
            except ValueError as error:
                return str(error)
            if len(self._known) >= _KNOWN_SIZES:
                self._known.clear()
            pairs = zip(signature.outputs.values(), shapes, strict=True)
            outputs = self._known[key] = [(dtype, tuple(shape)) for (dtype, _), shape in pairs]
        return outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what the original model does, as arrays of the same library as the first input."""
        tensors, reasons = None, []
        for signature in self._signatures:
            if (given := signature.bind(args, kwargs)) is not None:
                dense = {name: arrays.dense(array, name) for name, array in given.items()}
                tensors = {name: arrays.as_tensor(array) for name, array in dense.items()}
                if not isinstance(kinds := self._outputs_for(signature, tensors), str):
                    break
                reasons.append(kinds)
        else:
            if tensors is None:
                raise TypeError(f"the model takes {' or '.join(each.refusal() for each in self._signatures)}")
            raise mismatch(self._signatures, tensors, reasons)
        for name in signature.writes:
            if tensors[name].device != self._device or dense[name] is not given[name]:
                raise ValueError(f"the model writes {name}, which must be contiguous, writable and on {self._device}")
        first = next(iter(dense.values()), np.empty(0))
        with arrays.on_stream_of(first):
            if self._on_gpu and not all(map(arrays.is_torch, dense.values())):  # PyTorch's are on this stream already
                for array in dense.values():
                    arrays.await_producer(array)
            outputs = self._results(signature, first, list(tensors.values()), kinds)
        return trees.fill(signature.result, dict(zip(signature.outputs, outputs, strict=True)))

    def _results(self, signature: Signature, first: Any, tensors: list[Any], kinds: list[Kind]) -> list[Any]:
        """NumPy and PyTorch allocate their own, so that PyTorch's allocator knows which stream they are used on."""
        if isinstance(first, np.ndarray) and self._on_gpu:
            places = self._held.uploads
            for number, tensor in enumerate(tensors):
                places[number] = self._on_device(tensor, places.get(number))
                tensors[number] = places[number].tensor
            results = self._run(signature, tensors)
            if not results:  # nothing else would wait for the kernels that read `places`
                arrays.synchronize(self._device)
            return list(map(arrays.to_numpy, results))
        if isinstance(first, np.ndarray):
            outputs = [np.empty(shape, arrays.numpy_dtype(dtype)) for dtype, shape in kinds]
        elif arrays.is_torch(first):
            torch = sys.modules["torch"]
            outputs = [torch.empty(shape, dtype=getattr(torch, dtype), device=first.device) for dtype, shape in kinds]
        else:
            return arrays.like(first, self._run(signature, tensors))
        tensors += map(arrays.as_tensor, outputs)
        with self._lock:
            self._functions[f"{signature.name}_into"](*tensors)
        return _without_padding(signature, outputs)

    def _run(self, signature: Signature, tensors: list[Any]) -> list[Any]:
        with self._lock, arrays.on_device(self._device):
            result = self._functions[signature.name](*tensors)
        return _without_padding(signature, [result] if len(signature.outputs) == 1 else list(result))

    def _on_device(self, tensor: Any, place: arrays.Buffer | None) -> arrays.Buffer:
        """A copy, in `place` if that has room."""
        place = arrays.buffer_for(tensor.shape, str(tensor.dtype), self._device, place)
        arrays.copy_into(place.tensor, tensor)
        return place

    def _uploaded(self, array: Any, name: str, place: arrays.Buffer | None) -> arrays.Buffer:
        """The same for a caller's array."""
        array = arrays.dense(array, name)
        with arrays.on_stream_of(array):
            if not arrays.is_torch(array):
                arrays.await_producer(array)
            return self._on_device(arrays.as_tensor(array), place)

    def set_input(self, key: str | int | None = None, value: Any = None, /, **inputs: Any) -> None:
        """Copies an input, given by its name or number, to the model's device. Keywords set several."""
        names = list(dict.fromkeys(name for signature in self._signatures for name in signature.inputs))
        for name, array in [*([] if key is None else [(key, value)]), *inputs.items()]:
            if name not in names and name not in range(len(names)):
                raise ValueError(f"the model has no input {name!r}; its inputs are {', '.join(names)}")
            name = names[name] if isinstance(name, int) else name
            self._held.inputs[name] = self._uploaded(array, name, self._held.inputs.get(name))

    def _held_call(self) -> tuple[Signature, list[Any], list[Kind]]:
        held, reasons = {name: buffer.tensor for name, buffer in self._held.inputs.items()}, []
        for signature in self._signatures:
            tensors = {name: held[name] for name in signature.inputs if name in held}
            if not isinstance(kinds := self._outputs_for(signature, tensors), str):
                return signature, list(tensors.values()), kinds
            reasons.append(kinds)
        raise mismatch(self._signatures, held, reasons)

    def run(self, **inputs: Any) -> None:
        """Runs on the inputs that this thread has set, and waits for the end."""
        self.set_input(**inputs)
        self._held.outputs = self._run(*self._held_call()[:2])
        arrays.synchronize(self._device)

    def get_output(self, index: int) -> arrays.Array:
        """One of the tensors from this thread's last `run`. A later run does not overwrite it."""
        if self._held.outputs is None:
            raise RuntimeError("there is no output yet; call run() first")
        if not 0 <= index < len(self._held.outputs):
            raise IndexError(f"there is no output {index}; the model has {len(self._held.outputs)}")
        return arrays.Array(self._held.outputs[index])

    def benchmark(self, device: Any = None, *, repeat: int = 5, number: int = 5, **inputs: Any) -> Timings:
        """Times `repeat` series of `number` runs on this thread's inputs. The runs advance any state.

        `device` is ignored. It is there because Relay's executor takes one.
        """
        if repeat < 1 or number < 1:
            raise ValueError("repeat and number must be at least 1")
        self.run(**inputs)
        signature, tensors, kinds = self._held_call()
        outputs = [arrays.Buffer(shape, dtype, self._device) for dtype, shape in kinds]
        tensors += [each.tensor for each in outputs]
        function = self._functions[f"{signature.name}_into"]

        def seconds(runs: int) -> float:
            start = time.perf_counter()
            for _ in range(runs):
                function(*tensors)
            arrays.synchronize(self._device)
            return (time.perf_counter() - start) / runs

        with self._lock:
            seconds(2)  # on a GPU, the second of these builds the graph
            times = tuple(seconds(number) for _ in range(repeat))
        spread = min(times), max(times), statistics.pstdev(times)
        return Timings(times, statistics.fmean(times), statistics.median(times), *spread)


def load(path: str | os.PathLike[str], device: str | None = None) -> Model:
    """Loads a model that `export` wrote. `device` chooses among several GPUs, as in "cuda:1".

    The file is a shared library, so load only one that you trust.
    """
    return Model(Path(path), None if device is None else str(device))
