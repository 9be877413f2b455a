"""A hook at the start of each Python function that one thread calls, so that the thread can be paused anywhere."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import get_ident
from types import CodeType
from typing import Any

from ..compat.dynamo import skip_code

_PACKAGE = str(Path(__file__).parents[1])
_UNASSIGNED_TOOLS = (3, 4)  # of `sys.monitoring`; the others are for debuggers, profilers and the like


@contextlib.contextmanager
def at_each_call(hook: Callable[..., None]) -> Iterator[None]:
    """From Python 3.12, a trace function instruments every line in all threads, which nearly halves their speed."""
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = next((n for n in _UNASSIGNED_TOOLS if monitoring and not monitoring.get_tool(n)), None)
    if tool is None:
        sys.settrace(hook)
        try:
            yield
        finally:
            if sys.gettrace() == hook:  # not so in a forked child
                sys.settrace(None)
        return
    owner, events = get_ident(), monitoring.events

    def on_call(code: CodeType, _: int) -> Any:
        """What other threads run loses the hook, except for this package, in which they may be compiling too."""
        if get_ident() == owner:
            return hook()
        return None if code.co_filename.startswith(_PACKAGE) else monitoring.DISABLE

    skip_code(on_call.__code__)
    monitoring.use_tool_id(tool, __name__)
    try:
        for event in (events.PY_START, events.PY_RESUME):
            monitoring.register_callback(tool, event, on_call)
        monitoring.restart_events()
        monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
        yield
    finally:
        monitoring.set_events(tool, events.NO_EVENTS)
        monitoring.free_tool_id(tool)
