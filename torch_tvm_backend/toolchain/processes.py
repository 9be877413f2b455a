"""Worker processes. They are plain subprocesses, so they start from notebooks and unguarded scripts."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

Spawned = tuple[subprocess.Popen[bytes], Connection]


def spawn(module: str, *args: str, variables: Mapping[str, str] | None = None, **how: Any) -> Spawned:
    """Runs `module.main()` from this very package, installed or not. `sys.argv[1]` is its connection's descriptor."""
    ours, theirs = Pipe()
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    command = [sys.executable, "-Pc", f"from {module} import main; main()", str(theirs.fileno()), *args]
    how = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | how
    with theirs:
        env = {**os.environ, "PYTHONPATH": path, **(variables or {})}
        return subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **how), ours


def exit_cause(code: int) -> str | None:
    return signal.strsignal(-code) if code < 0 else f"exit status {code}"
