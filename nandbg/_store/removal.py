"""Deleting runs. Nothing else in nandbg deletes a trace."""

import contextlib
from pathlib import Path

from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._store.layout import CAPTURE_SUFFIX, Store, run_id_of
from nandbg._store.leftovers import is_left_over


def local_store() -> Store:
    store = Store.at().through()
    if store.remote:
        raise NandbgError(
            f"runs in {store} are deleted there. Unset NANDBG_ADDRESS for local ones."
        )
    return store


def why_in_use(store: Store, trace: Path) -> str | None:
    for ring in store.rings(trace.stem):
        with contextlib.suppress(FileNotFoundError):
            if not is_left_over(store, ring):
                return "it is still recording"
    with contextlib.suppress(FileNotFoundError):
        if store.hosts.keeper_elsewhere(trace.stem) or platform.is_open_in_duckdb(trace):
            return "it is still recording, or open in another program"
    return None


def remove(store: Store, trace: Path) -> int:
    """Returns the bytes that it freed."""
    rings = [ring for ring in store.ring_folder.glob("*") if run_id_of(ring) == trace.stem]
    steps = [one for one in store.folder.glob("*.*.*") if run_id_of(one) == trace.stem]
    steps = [one for one in steps if one.suffix in (CAPTURE_SUFFIX, ".part")]
    files = [*rings, *steps, trace, trace.with_suffix(".duckdb.wal"), store.listing(trace)]
    freed = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            freed += file.stat().st_size
            file.unlink()
    for job in store.job_folder.glob("*"):
        if platform.read_claim(job).partition(" ")[0] == trace.stem:
            job.unlink()
    store.hosts.release(trace.stem)
    return freed
