"""Joins the inherited run when, and only if, this process imports torch.

Python imports this file at start-up because its folder is on PYTHONPATH. That may be any Python,
with or without nandbg, so it uses little and imports less.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False


def _join_run(_: object) -> None:
    try:
        from nandbg.tracer._api import join_inherited_run

        join_inherited_run()
    except Exception as error:
        if type(error).__name__ == "ProbeUnavailable":  # it was asked for by name
            raise SystemExit(f"nandbg: {error}") from None
        sys.stderr.write(f"nandbg: process {os.getpid()} is not traced: {error}\n")


def _follow_ray(_: object) -> None:
    """A driver may never import torch, and must still pass the run on."""
    try:
        from nandbg.tracer._api import follow_ray
    except ImportError:
        return
    follow_ray()


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "_NANDBG_RUN" in os.environ:
        if TYPE_CHECKING:
            from nandbg._boot.nandbg_imports import AfterImport
        else:
            from nandbg_imports import AfterImport
        AfterImport("torch", _join_run)
        AfterImport("ray", _follow_ray)
    _run_hidden_sitecustomize()
