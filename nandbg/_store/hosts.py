"""The hosts that share a store on a network file system: which are alive, and who keeps a run.

Such a file system's locks may hold only within one host, so nothing here rests on them. A host is
alive while it touches its file. The keeper of a run is the one host that may write to its trace.
"""

import contextlib
import functools
import hashlib
import os
import time
from pathlib import Path

from nandbg._base import platform

LEASE_SECONDS = 15.0  # of silence, after which a host is taken for dead. A reader may wait so long
PULSE_SECONDS = 1.0


@functools.cache
def this_host() -> str:
    """A tag for file names. It lasts as long as the process, though a laptop's name may not."""
    return hashlib.sha256(os.fsencode(platform.host_name())).hexdigest()[:8]


class Hosts:
    """A store's folder of hosts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claims = folder / "keepers"

    def create(self) -> None:
        for folder in (self.folder, self._claims):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.pulse()

    def pulse(self) -> None:
        with contextlib.suppress(OSError):
            self.file("pulse").touch(0o600)

    def file(self, kind: str, host: str | None = None) -> Path:
        return self.folder / f"{host or this_host()}.{kind}"

    def last_heard(self, host: str) -> float:
        return modified_at(self.file("pulse", host))

    def is_alive(self, host: str) -> bool:
        return self.now() - self.last_heard(host) < LEASE_SECONDS

    def now(self) -> float:
        """By the file server's clock, which dates the pulses too. The hosts' own may differ."""
        try:
            self.file("clock").touch(0o600)
        except OSError:  # a store that is only read
            return time.time()
        return modified_at(self.file("clock"))

    def keeper_elsewhere(self, run: str) -> str | None:
        """The live host, other than this one, that keeps the run."""
        _, host = self._latest_claim(run)
        return host if host and host != this_host() and self.is_alive(host) else None

    def keep(self, run: str) -> bool:
        """Become the run's keeper, unless another host is. Claims are numbered, so that of several
        hosts which find the same keeper dead, only one succeeds it."""
        number, host = self._latest_claim(run)
        if host and (host == this_host() or self.is_alive(host)):
            return host == this_host()
        self.pulse()
        platform.claim(self._claims / f"{run}.{number + 1}", this_host())
        return self._latest_claim(run)[1] == this_host()

    def kept_here(self) -> set[str]:
        runs = {claim.stem for claim in self._all_claims()}
        return {run for run in runs if self._latest_claim(run)[1] == this_host()}

    def release(self, run: str) -> None:
        for claim in self._claims_on(run):
            claim.unlink(missing_ok=True)

    def _latest_claim(self, run: str) -> tuple[int, str | None]:
        for claim in self._claims_on(run)[-1:]:
            with contextlib.suppress(OSError):
                return int(claim.suffix[1:]), platform.read_claim(claim)
            return int(claim.suffix[1:]), None  # it was released just now, or copied as a file
        return 0, None

    def _claims_on(self, run: str) -> list[Path]:
        claims = [claim for claim in self._all_claims() if claim.stem == run]
        return sorted(claims, key=lambda claim: int(claim.suffix[1:]))

    def _all_claims(self) -> list[Path]:
        return [claim for claim in self._claims.glob("*.*") if claim.suffix[1:].isdecimal()]


def modified_at(path: Path) -> float:
    """0 for a missing file. NFS answers `stat` from a cache, but asks its server at `open`."""
    try:
        with open(path, "rb", opener=platform.open_private) as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0
