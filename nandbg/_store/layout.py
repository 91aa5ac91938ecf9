"""Where things lie in a store: one DuckDB file per run, the rings, and the daemon's files."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._base.text import slashed
from nandbg._store.hosts import Hosts, modified_at, this_host
from nandbg._store.remote import CLIENT_KEY, Remote, checked_address

CAPTURE_SUFFIX = ".step"
STORED_SUFFIX = ".stored"  # an empty file beside the ring of a host that fell silent
_STAMP = "%Y%m%d-%H%M%S-%f"
_RUN_ID = re.compile(r"(?P<slug>[\w.-]+)-(?P<stamp>\d{8}-\d{6}-\d{6})")
# DuckDB reads \ as /, and takes only UTF-8. It puts a file's log before the first ?, as in a URL.
_MISREAD, _MISWRITTEN = re.compile("[\\\\\ud800-\udfff]"), re.compile("[?]")


def path_obstacle(path: Path, *, with_log: bool = False) -> str | None:
    """Why DuckDB cannot use a file at this path, or one that has a write-ahead log."""
    text = slashed(os.path.realpath(path))
    if not (found := _MISREAD.search(text) or (with_log and _MISWRITTEN.search(text))):
        return None
    what = f"a `{found[0]}`" if found[0].isascii() else "bytes that are not UTF-8"
    return f"DuckDB cannot use a path with {what} in it"


def slug_of(name: str) -> str:
    """The part of a run's name that is safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:60].strip(".-") or "run"


def new_run_id(name: str) -> str:
    """The run's file stem. It holds the start time, so runs sort without being opened."""
    return f"{slug_of(name)}-{datetime.now(UTC):{_STAMP}}"


def is_run_id(text: object) -> bool:
    return isinstance(text, str) and _RUN_ID.fullmatch(text) is not None


def started_at(run_id: str) -> datetime:
    return datetime.strptime(start_stamp(Path(f"{run_id}.duckdb")), _STAMP).replace(tzinfo=UTC)


def start_stamp(path: Path) -> str:
    if found := _RUN_ID.fullmatch(path.stem):
        return found["stamp"]
    return f"{datetime.fromtimestamp(path.lstat().st_mtime, UTC):{_STAMP}}"


@dataclass(frozen=True)
class Store:
    """A folder of runs, and the names of the files in it."""

    folder: Path
    remote: Remote | None = None  # with one, the folder holds only rings on their way there

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None = None) -> "Store":
        """The given folder, else NANDBG_DIR, else ./.nandbg."""
        chosen = folder or os.environ.get("NANDBG_DIR") or ".nandbg"
        return cls(Path(os.path.realpath(os.path.expanduser(chosen))))

    def through(self, address: str | None = None, key: str | None = None) -> "Store":
        """With the daemon at that address, else at NANDBG_ADDRESS, else with its own."""
        if not (address := address or os.environ.get("NANDBG_ADDRESS")):
            return self
        key = os.environ.get("NANDBG_KEY") or key or str(self.keys / CLIENT_KEY)
        return replace(self, remote=Remote(checked_address(address), Path(key).absolute()))

    def __str__(self) -> str:
        return f"the store at {self.remote.address}" if self.remote else str(self.folder)

    @property
    def ring_folder(self) -> Path:
        return self.folder / (f"rings-{_digest(self.remote.address)}" if self.remote else "rings")

    @property
    def keys(self) -> Path:
        return self.folder / "keys"

    @property
    def job_folder(self) -> Path:
        return self.folder / "jobs"

    @property
    def hosts(self) -> Hosts:
        return Hosts(self.folder / "hosts")

    @property
    def lock(self) -> Path:
        """Each host has a daemon of its own."""
        return self.hosts.file("lock")

    @property
    def log(self) -> Path:
        return self.folder / "daemon.log"

    def create(self) -> None:
        if not self.remote and (obstacle := path_obstacle(self.folder, with_log=True)):
            raise NandbgError(
                f"cannot write to the store {self.folder}: {obstacle}. "
                "Set NANDBG_DIR to another folder."
            )
        try:
            is_new = not (self.folder.is_dir() and any(self.folder.iterdir()))
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.ring_folder.mkdir(mode=0o700, exist_ok=True)
            self.hosts.create()
            if is_new:  # an existing folder may hold files that the user wants in git
                (self.folder / ".gitignore").write_text("*\n")
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else reason_of(error)
            raise NandbgError(
                f"cannot write to the store {self.folder}: {cause}. "
                "Set NANDBG_DIR to a folder that you can write to."
            ) from None

    def socket(self) -> Path:
        """That of the first release's daemon while one listens, since it takes every ring."""
        first, own = (
            platform.socket_path(self.folder / f"{name}.sock", f"{_digest(self.folder)}{tag}.sock")
            for name, tag in (("daemon", ""), (this_host(), f"-{this_host()}"))
        )
        return first if platform.is_listening(first) else own

    def run_of_job(self, job: str, proposed: str) -> str:
        """The run that every launch of a job joins: the one that was proposed first."""
        found = self.claim(job, proposed)
        return found if is_run_id(found) else proposed

    def claim(self, key: str, text: str) -> str:
        """The first text that was given for the key. Its first word is the run that it is about."""
        self.create()
        self.job_folder.mkdir(mode=0o700, exist_ok=True)
        return platform.claim(self.job_folder / _digest(key), text)

    def claimed(self, key: str) -> str | None:
        with contextlib.suppress(OSError):
            return platform.read_claim(self.job_folder / _digest(key))
        return None

    def trace(self, run_id: str) -> Path:
        return self.folder / f"{run_id}.duckdb"

    def listing(self, trace: Path) -> Path:
        """Where a finished run's row in the list of runs is kept."""
        return self.folder / "listings" / f"{trace.stem}.json"

    def capture(self, run_id: str, uid: str) -> Path:
        """Where a process saves the step of its first harm."""
        return self.folder / f"{run_id}.{uid}{CAPTURE_SUFFIX}"

    def ring(self, run_id: str, uid: str) -> Path:
        return self.ring_folder / f"{run_id}.{uid}@{this_host()}.ring"

    def rings(self, run_id: str | None = None) -> list[Path]:
        """The rings of processes that are alive, or dead with records still to be stored."""
        files = {one for one in self.ring_folder.glob("*") if run_id in (None, run_id_of(one))}
        rings = sorted(one for one in files if one.suffix == ".ring")
        return [r for r in rings if r.with_suffix(STORED_SUFFIX) not in files or self._is_back(r)]

    def _is_back(self, ring: Path) -> bool:
        """Whether its host has been heard from since its ring was stored in its absence."""
        stored = modified_at(ring.with_suffix(STORED_SUFFIX))
        return (host := foreign_host_of(ring)) is None or self.hosts.last_heard(host) > stored

    def damaged_rings(self, run_id: str | None = None) -> list[Path]:
        """Those that were set aside, and an empty file for each that could not be made."""
        rings = sorted(self.ring_folder.glob("*.damaged"))
        return [ring for ring in rings if run_id in (None, run_id_of(ring))]

    def traces(self) -> list[Path]:
        """Every run's file, latest first, counting those that so far have only a ring."""
        pending = {self.trace(run_id_of(ring)) for ring in self.rings() + self.damaged_rings()}
        paths = set(self.folder.glob("*.duckdb")) | {p for p in pending if is_run_id(p.stem)}
        return sorted(paths, key=start_stamp, reverse=True)


def _digest(text: str | Path) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def run_id_of(ring: Path) -> str:
    return ring.name.rsplit(".", 2)[0]


def uid_of(ring: Path) -> str:
    return ring.stem.rpartition(".")[2].partition("@")[0]


def foreign_host_of(ring: Path) -> str | None:
    """None for a ring of this host's, and for one that its host has handed over."""
    host = ring.stem.partition("@")[2]
    return host if host and host != this_host() else None
