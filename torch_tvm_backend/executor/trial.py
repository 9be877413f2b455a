"""The new process in which `export` tries its file. It reads pickled calls, and writes their results."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path

from .arrays import numpy_dtype, to_numpy
from .file_format import read_manifest
from .model import load

# On a GPU the kernels are first launched one by one, then replayed on copies, and then on the tensors themselves.
_ROUNDS = {"cpu": 1, "cuda": 4}


def main(path: str, index: str) -> None:
    device = read_manifest(Path(path))["device"]
    model, calls, rounds = load(path, f"{device}:{index}"), pickle.load(sys.stdin.buffer), []
    for _ in range(_ROUNDS[device]):
        model.reset()
        results = []
        for signature, contents in zip(model._signatures, calls, strict=True):
            kinds = zip(contents, signature.inputs.items(), strict=True)
            model.set_input(
                **{name: each.view(numpy_dtype(dtype)).reshape(shape) for each, (name, (dtype, shape)) in kinds}
            )
            outputs = model._run(signature, [model._held.inputs[name] for name in signature.inputs])
            results.append([to_numpy(tensor).tobytes() for tensor in outputs])
            del outputs  # so that their addresses recur
        rounds.append(results)
    pickle.dump(rounds, sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
