"""What is asked of every system in the same words."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_STANDARD_ERROR = 2
KILLED_BY = 128  # a shell reports this plus the signal's number
INTERRUPTED_STATUS = KILLED_BY + signal.SIGINT
# Environment variables with which glibc keeps freed blocks, instead of faulting them in again.
STEADY_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}


def host_name() -> str:
    return socket.gethostname()


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("nandbg")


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


def when_asked_to_stop(action: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())
