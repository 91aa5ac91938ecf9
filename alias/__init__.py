"""`import tracer`: the short name of `nandbg.tracer`."""

from nandbg.tracer import Diagnosis, HarmError, install, paused, step, uninstall, watch

__all__ = ["Diagnosis", "HarmError", "install", "paused", "step", "uninstall", "watch"]
