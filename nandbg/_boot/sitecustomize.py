"""Joins the inherited run when, and only if, this process imports torch.

Python imports this file at start-up because its folder is on PYTHONPATH. That may be any Python,
with or without nandbg, so it uses little and imports less.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _AfterTorchImport:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        load = loader.exec_module

        def load_then_trace(module: object) -> None:
            del loader.exec_module
            load(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            _join_run()

        loader.exec_module = load_then_trace


def _join_run() -> None:
    try:
        from nandbg.tracer._api import join_inherited_run

        join_inherited_run()
    except Exception as error:
        if type(error).__name__ == "ProbeUnavailable":  # it was asked for by name
            raise SystemExit(f"nandbg: {error}") from None
        sys.stderr.write(f"nandbg: process {os.getpid()} is not traced: {error}\n")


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
        sys.meta_path.insert(0, _AfterTorchImport())
    _run_hidden_sitecustomize()
