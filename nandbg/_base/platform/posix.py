"""Linux and macOS: memory, files, locks, the local socket and detached processes."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import select
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from nandbg._base.errors import NandbgError

assert sys.platform != "win32"

_MAX_SOCKET_PATH = 100  # sun_path holds 107 bytes on Linux and 103 on macOS
_MADV_POPULATE_WRITE = 23  # the mmap module has no name for it
_libc = ctypes.CDLL(None)
_MAP_FIXED = 0x10  # nor for this
_SIGACTION_BYTES = 512  # more than the struct takes on any system
_OMP_PAUSE_SOFT = 1


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory_bytes() -> int:
    """The most that this process has had."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def around_forks(before: Callable[[], None], in_child: Callable[[], None]) -> None:
    os.register_at_fork(before=before, after_in_child=in_child)


def end_openmp_threads() -> None:
    """The next parallel loop starts them again. GNU's would wait for ever for them after a fork."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def extension_link_flags(folders: Sequence[Path], libraries: Sequence[str]) -> list[str]:
    """For a Python extension that uses libraries which the process has already loaded."""
    if sys.platform == "darwin":
        return ["-undefined", "dynamic_lookup"]
    return [*(f"-L{folder}" for folder in folders), *(f"-l{name}" for name in libraries)]


# Files


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`, with which a new file is for this user alone."""
    return os.open(path, flags, 0o600)


def discard(path: Path) -> None:
    """Delete a file that another process may have open, or mapped."""
    path.unlink(missing_ok=True)


def claim(path: Path, text: str) -> str:
    """Store a short text unless one is already there, and return the one that is."""
    with contextlib.suppress(FileExistsError):
        path.symlink_to(text)  # atomic, with its content
    return read_claim(path)


def read_claim(path: Path) -> str:
    return os.readlink(path)


def has_input(descriptor: int, seconds: float) -> bool:
    """Whether a file or a pipe can be read within that time."""
    return bool(select.select([descriptor], [], [], seconds)[0])


def allocate(file: IO[bytes], size: int) -> None:
    """A write to a hole in a mapped file kills the process with SIGBUS when the disk is full."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for offset in range(0, size, 2**20):
            os.pwrite(file.fileno(), bytes(min(2**20, size - offset)), offset)


def map_file(file: IO[bytes], size: int) -> mmap.mmap:
    """A shared mapping that, unlike Python's own before 3.13, keeps no descriptor.

    The file is mapped over an anonymous mapping, whose object then stands for it.
    """
    memory = mmap.mmap(-1, size)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    how = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED)
    if call(address, ctypes.c_size_t(size), *how, file.fileno(), ctypes.c_long(0)) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def prefault(memory: mmap.mmap, start: int, end: int) -> None:
    """Make these bytes ready for writing, as Linux can from 5.14 on. It frees the GIL."""
    if sys.platform == "linux":
        start -= start % mmap.PAGESIZE
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + start)
        _libc.madvise(address, ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)


# Locks


Lock = mmap.mmap


def hold_lock(path: Path) -> Lock:
    """Until the result is closed, in forked children too, or the process dies.

    On Linux a lock lasts as long as a mapping of the open file does, and no `close` can end that.
    """
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return map_file(file, 1) if sys.platform == "linux" else mmap.mmap(file.fileno(), 1)


def try_lock(path: Path) -> IO[bytes] | None:
    """The file, which holds the lock until it is closed, or None if another process has it."""
    file = open(path, "ab", opener=open_private)  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_lock_held(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def is_open_in_duckdb(path: Path) -> bool:
    """In another process. DuckDB takes a record lock, which `flock` does not see."""
    with path.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


# The socket between processes on one machine


def socket_path(wanted: Path, unique_name: str) -> Path:
    """The wanted path if it fits a Unix socket, else one in a private temporary folder."""
    if len(os.fsencode(wanted)) <= _MAX_SOCKET_PATH and str(wanted).isprintable():
        return wanted
    folder = Path(f"/tmp/nandbg-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o77:
        raise NandbgError(
            f"{folder} is not private to you, so the daemon's socket cannot go there. "
            "Remove it, or choose a store with a shorter path."
        )
    return folder / unique_name


def bound(router: Any, path: Path) -> contextlib.AbstractContextManager[object]:
    """Have a ZeroMQ socket listen there, to this user alone."""
    router.bind(f"ipc://{path}")
    return contextlib.nullcontext()


def connect(dealer: Any, path: Path) -> None:
    dealer.connect(f"ipc://{path}")


def is_listening(path: Path) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(os.fsencode(path))
    except BlockingIOError:  # alive, but too busy to accept
        return True
    except OSError:
        return False
    return True


# Processes and signals


def run_detached(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], timeout: float
) -> None:
    """Away from the caller's terminal, its signals and its working directory."""
    subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd="/",
        env=environment,
        start_new_session=True,
        timeout=timeout,
        check=False,
    )


_ORPHAN = """\
import os, sys
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
os.chdir("/")
os.setsid()
os.fork() or os.execv(sys.argv[1], sys.argv[1:])"""


def start_orphan(command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    """As `run_detached`, but it is no child of ours, and no descriptor is opened here for it."""
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    starter = [sys.executable, "-ISc", _ORPHAN, *command]
    # conda's Python has no `setsid=` here, so the starter does that itself.
    child = os.posix_spawn(starter[0], starter, environment, file_actions=streams, setsigmask=())
    with contextlib.suppress(ChildProcessError):  # the program reaps its children, or ignores them
        os.waitpid(child, 0)


def go_to_background() -> Callable[[], None]:
    """Carry on in a child. The parent exits once that calls the returned function, or dies."""
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        os.read(ready, 1)
        os._exit(0)
    os.close(ready)
    return lambda: os.close(announce)


@contextlib.contextmanager
def keeping_disposition(number: int) -> Iterator[None]:
    """Python's handler may change meanwhile, but a C library's, and the flags, stay as they are."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    try:
        yield
    finally:
        sigaction(number, saved, None)
