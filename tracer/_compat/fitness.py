"""Which parts of the tracer do not work with this torch.

For a tested release that is known. A newer one is put through a self-check, in a process of its
own, so that neither its random numbers nor a crash can reach the program.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

import nandbg
from nandbg._base import platform
from nandbg._base.notices import swallowing
from nandbg._store.client import Client, is_listening
from nandbg._store.layout import Store
from nandbg.tracer._compat.versions import COMPILE_FLOORS, INSTALLED, NEWEST_TESTED, as_text

Faults = dict[str, str]  # what was found wrong, by part

# Each part that the self-check tries, and what follows if it fails.
PARTS = {
    "probe": "the probe is off",
    "lines": "a phase or a line may be wrong",
    "compile": "torch.compile is not followed",
    "replay": "replay is off",
    "samples": "samples are not named",
}
IS_UNTESTED = INSTALLED > NEWEST_TESTED
OFF_IN_THE_CHECK = "_NANDBG_SELF_CHECK"  # a variable: the parts that it is not trying just now
_PROGRAM = Path(nandbg.__file__).parent / "_cli" / "selfcheck_program.py"
_MOST_SECONDS = 180  # many times what it takes, for a cold disk
_OF_THE_JOB = r"_?NANDBG_.*|SLURM_.*|TORCHELASTIC_.*|(LOCAL_)?(RANK|WORLD_SIZE)"


def faults_of(probe: str, anew: bool = False) -> Faults:
    if OFF_IN_THE_CHECK in os.environ:
        return dict.fromkeys(os.environ[OFF_IN_THE_CHECK].split(), "it is not being tried")
    if IS_UNTESTED:
        return _kept_or_checked(probe, anew)
    needs = f"the {probe} probe needs torch {as_text(COMPILE_FLOORS[probe])} for it"
    return {"compile": needs} if COMPILE_FLOORS[probe] > INSTALLED else {}


def described(faults: Faults) -> str:
    return "; ".join(f"{PARTS[part]} ({fault})" for part, fault in faults.items())


@functools.cache
def _kept_or_checked(probe: str, anew: bool) -> Faults:
    path = _result_path(probe)
    if not anew:
        with swallowing("reading the self-check's result", OSError, ValueError):
            return dict(json.loads(path.read_text()))
    try:
        faults = _checked(probe)
    except subprocess.TimeoutExpired:  # it says nothing of torch, so it is not kept
        return {"probe": f"it did not end in {_MOST_SECONDS} seconds"}
    with swallowing("keeping the self-check's result", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(faults))
    return faults


def _result_path(probe: str) -> Path:
    """A new installation of torch or of nandbg is checked anew."""
    files = [Path(torch.__file__), _PROGRAM, *sorted(Path(__file__).parent.glob("*.py"))]
    identity = [sysconfig.get_path("stdlib"), *((file, file.stat().st_mtime) for file in files)]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return platform.cache_folder() / f"self-check-{torch.__version__}-{probe}-{digest}.json"


def _checked(probe: str) -> Faults:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store, findings = Store(Path(folder, "store")), Path(folder, "findings")
        findings.touch()
        environment = {k: v for k, v in os.environ.items() if not re.fullmatch(_OF_THE_JOB, k)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment |= {"NANDBG_DIR": str(store.folder), "NANDBG_PROBE": probe}
        try:
            status = subprocess.call(
                [sys.executable, shutil.copy(_PROGRAM, folder), findings],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**environment, "CUDA_VISIBLE_DEVICES": ""},
                timeout=_MOST_SECONDS,
            )
        finally:
            with swallowing("stopping the self-check's daemon"):
                _stop_daemon(store)
        found = dict(map(json.loads, findings.read_text().splitlines()))
    faults = {part: found.get(part, f"its check ended with status {status}") for part in PARTS}
    return {part: fault for part, fault in faults.items() if fault}


def _stop_daemon(store: Store) -> None:
    if is_listening(store):
        with Client(store) as client:
            client.request("stop")
