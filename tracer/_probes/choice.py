"""Choosing the probe: the one that was asked for, or the best that works here."""

from typing import NamedTuple

import torch

from nandbg._base.errors import NandbgError
from nandbg.tracer._compat.fitness import Faults, faults_of
from nandbg.tracer._probes.native import build


class Choice(NamedTuple):
    """A probe's name, and what does not work under it with this torch."""

    probe: str
    faults: Faults
    why_not_native: str | None = None


class NoNativeProbe(NandbgError):
    """It was asked for by name, and is not available."""


def choose(wanted: str, anew: bool = False) -> Choice:
    """With `anew`, neither a failed build nor a self-check is taken from the cache."""
    why_not_native = None
    if wanted != "python":
        try:
            build.load(insist=anew or wanted == "native")
            return Choice("native", _faults_of_a_working("native", anew))
        except NandbgError as error:
            if wanted == "native":
                raise NoNativeProbe(f"the native probe is not available: {error}") from None
            why_not_native = str(error)
    return Choice("python", _faults_of_a_working("python", anew), why_not_native)


def _faults_of_a_working(probe: str, anew: bool) -> Faults:
    faults = faults_of(probe, anew)
    if "probe" in faults:
        raise NandbgError(
            f"the {probe} probe failed its self-check on torch {torch.__version__}: "
            f"{faults['probe']}; `nandbg doctor` checks again"
        )
    return faults
