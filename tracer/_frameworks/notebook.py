"""IPython: a failing cell does not end the process, and a cell's file name means nothing."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from nandbg.tracer._patches import Patches


def shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def cell_name(file: str) -> str | None:
    """Such as In[3]."""
    with contextlib.suppress(AttributeError, TypeError):
        return str(shell().compile.format_code_name(file)[1])
    return None


def follow_cells(patches: Patches, ended: Callable[[BaseException | None], None]) -> None:
    if (events := getattr(shell(), "events", None)) is None:
        return

    def after_cell(result: Any) -> None:
        ended(getattr(result, "error_in_exec", None))

    def forget() -> None:
        with contextlib.suppress(ValueError):
            events.unregister("post_run_cell", after_cell)

    events.register("post_run_cell", after_cell)
    patches.on_undo(forget)
