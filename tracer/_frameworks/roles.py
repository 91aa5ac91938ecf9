"""What a process is there for, and which others were there before the tracer."""

import multiprocessing
import os
import sys
import threading
import traceback

import torch

from nandbg._base.text import slashed
from nandbg.tracer._journal.journal import LOADER

_PROVISIONAL = ("child", "ray worker")  # such a process may yet show what it is for
_IN_RAY = (
    ("/rllib/core/learner/", "learner"),
    ("/rllib/env/", "env runner"),
    ("/rllib/evaluation/", "env runner"),
)


def role_here(is_root: bool, in_trial: bool, is_rank: bool, earlier: str | None) -> str:
    if earlier is not None and earlier not in _PROVISIONAL:
        return earlier
    if torch.utils.data.get_worker_info() is not None:
        return LOADER
    if is_root:
        return "main"
    if "RAY_RAYLET_PID" in os.environ:
        return _role_in_ray() or ("trial" if in_trial else "ray worker")
    return "rank" if is_rank else "child"


def started_earlier(probe: str) -> list[str]:
    """What cannot join the run any more."""
    threads = [
        t for t in threading.enumerate() if not (t.daemon or t is threading.current_thread())
    ]
    ray = sys.modules.get("ray")
    found = {
        "threads": probe == "python" and threads,
        "child processes": multiprocessing.active_children(),
        "any Ray actors": hasattr(ray, "is_initialized") and ray and ray.is_initialized(),
    }
    return [f"{what} that were started before install()" for what in found if found[what]]


def _role_in_ray() -> str | None:
    """Decided by the outermost frame that tells: an algorithm may hold a learner of its own."""
    files = [
        slashed(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    for file in reversed(files):
        if file.endswith("/tune/trainable/trainable.py"):
            return None
        if role := next((role for folder, role in _IN_RAY if folder in file), None):
            return role
    return None
