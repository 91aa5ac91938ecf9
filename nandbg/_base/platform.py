"""Everything that depends on the operating system."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from nandbg._base.errors import NandbgError

_MAX_SOCKET_PATH = 100  # sun_path holds 107 bytes on Linux and 103 on macOS
_MADV_POPULATE_WRITE = 23  # the mmap module has no name for it
_MAP_FIXED = 0x10  # nor for this
_SIGACTION_BYTES = 512  # more than the struct takes on any system
_OMP_PAUSE_SOFT = 1
_STANDARD_ERROR = 2
_KILLED_BY = 128  # a shell reports this plus the signal's number
INTERRUPTED_STATUS = _KILLED_BY + signal.SIGINT
# Environment variables with which glibc keeps freed blocks, instead of faulting them in again.
STEADY_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}


def host_name() -> str:
    return os.uname().nodename


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory_bytes() -> int:
    """The most that this process has had."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("nandbg")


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


@contextlib.contextmanager
def standard_descriptors_filled() -> Iterator[None]:
    """Meanwhile a closed one leads nowhere. Else a file of ours would get a library's warnings."""
    with contextlib.ExitStack() as fillers:
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR:
            fillers.callback(os.close, descriptor)
        os.close(descriptor)
        yield


def drop_output() -> None:
    with open(os.devnull, "wb") as nothing:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nothing.fileno(), stream.fileno())


def keep_new_files_private() -> None:
    os.umask(0o077)


def claim(path: Path, text: str) -> str:
    """Store a short text unless one is already there, and return the one that is."""
    with contextlib.suppress(FileExistsError):
        path.symlink_to(text)  # atomic, with its content
    return read_claim(path)


def read_claim(path: Path) -> str:
    return os.readlink(path)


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
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)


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


def endpoint(path: Path) -> str:
    """ZeroMQ's address for that socket."""
    return f"ipc://{path}"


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
os.fork() or os.execv(sys.argv[1], sys.argv[1:])"""


def start_orphan(command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    """As `run_detached`, but it is no child of ours, and no descriptor is opened here for it."""
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    starter = [sys.executable, "-ISc", _ORPHAN, *command]
    child = os.posix_spawn(
        starter[0], starter, environment, file_actions=streams, setsid=True, setsigmask=()
    )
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


def when_asked_to_stop(action: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


@contextlib.contextmanager
def keeping_disposition(number: int) -> Iterator[None]:
    """Python's handler may change meanwhile, but a C library's, and the flags, stay as they are."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    try:
        yield
    finally:
        sigaction(number, saved, None)


# Running a program in our place
#
# A signal does not say whether it was sent to this process alone, and so has to be passed on, or
# to its group or job, in which case the program has it already. So a witness stands beside the
# program, with every signal blocked. What it gets too was not for this process alone. Its command
# line ends as the program's does, so that `pkill` takes both or neither. When its input ends, this
# process has been killed, and it kills the program.

_WITNESS = """\
import os, signal as s, sys
while asked := os.read(0, 1):
    got = s.sigtimedwait(set(asked) - {0}, 0.02 if asked[0] else 0)
    rest = [s.sigtimedwait([n], 0) for n in s.sigpending()]
    os.write(1, bytes([0, *(one.si_signo for one in (got, *rest) if one)]))
os.kill(int(sys.argv[1]), 9)"""
_FORGET_SECONDS = 1.0  # how long the witness keeps a signal that never came here
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGPIPE}


def run_in_our_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The child gets our open files and our signals. Its status is negative if one killed it."""
    child = subprocess.Popen(command, env=environment, close_fds=False)
    caught = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}
    with _arrivals(caught) as arrived, _witness(child.pid, command[1:]) as witnessed:
        stop = None
        waiting: list[int] = []
        while child.poll() is None:
            waiting += arrived(0 if waiting else _FORGET_SECONDS)
            mine = {waiting.pop(0)} - {signal.SIGCHLD} if waiting else set()
            shared = witnessed(max(mine, default=0))
            while repeated := shared.intersection(waiting := waiting + arrived(0)):
                waiting = [number for number in waiting if number not in repeated]
                mine |= repeated - {signal.SIGCHLD}
                shared |= witnessed(0)
            # Had it been started directly, it would lead this group, and could not have left it.
            if os.getpgid(child.pid) != os.getpgrp() == os.getpid():
                shared = set()
            for number in mine - shared:
                os.kill(child.pid, number)
            stop = None if signal.SIGCONT in mine else min(mine & _STOPS, default=stop)
            if stop and signal.SIGCONT not in waiting and _is_stopped(child.pid):
                handler = signal.signal(stop, signal.SIG_DFL)
                signal.raise_signal(stop)  # so that a shell sees its job stop
                signal.signal(stop, handler)
                stop = None
    return child.returncode


def _is_stopped(child: int) -> bool:
    found = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return found is not None and found.si_code == os.CLD_STOPPED


@contextlib.contextmanager
def _arrivals(numbers: Iterable[int]) -> Iterator[Callable[[float], list[int]]]:
    """Catches these signals. The function gives those that have come, waiting so long for one."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with reader, writer, contextlib.ExitStack() as undo:
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in numbers:
            before = signal.signal(number, lambda *_: None)
            undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield lambda wait: [*reader.recv(256)] if select.select([reader], [], [], wait)[0] else []


@contextlib.contextmanager
def _witness(child: int, arguments: Sequence[str]) -> Iterator[Callable[[int], set[int]]]:
    """The function takes the signals that the witness has had, waiting a moment for one of them."""
    ours, theirs = socket.socketpair()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    command = [sys.executable, "-ISc", _WITNESS, str(child), *arguments]
    with theirs:
        end = theirs.fileno()
        witness = subprocess.Popen(command, stdin=end, stdout=end, stderr=subprocess.DEVNULL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def witnessed(number: int) -> set[int]:
        with contextlib.suppress(OSError):  # if it was killed, every signal is passed on
            ours.send(bytes([number]))
            return set(ours.recv(256)) - {0}
        return set()

    with ours, witness:
        try:
            yield witnessed
        finally:
            witness.kill()


def end_as_child_did(status: int) -> int:
    """Die of the signal that killed it, so that a shell sees the same, or return its status."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or ours would overwrite the child's
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return _KILLED_BY - status
