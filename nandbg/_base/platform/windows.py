"""Windows: memory and processes. It has no fork, and Ctrl-C reaches all of a console's programs."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from nandbg._base.platform import windows_files

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32")
_THIS_PROCESS = ctypes.c_void_p(-1)
_DETACHED = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP


def memory_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its size
    _kernel.GlobalMemoryStatusEx(status)
    return int(status[1])


def peak_memory_bytes() -> int:
    counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS
    _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
    return int(counters[1])


def around_forks(before: Callable[[], None], in_child: Callable[[], None]) -> None:
    pass


def end_openmp_threads() -> None:
    pass


def keeping_disposition(number: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def extension_link_flags(folders: Sequence[Path], libraries: Sequence[str]) -> list[str]:
    folders = [*folders, Path(sys.base_prefix, "libs")]
    return [*(f"-L{folder}" for folder in folders), *(f"-l{name}" for name in libraries)]


def _start(
    command: Sequence[str], environment: Mapping[str, str], **how: Any
) -> subprocess.Popen[bytes]:
    """A virtual environment's python.exe only starts the real one, and would stand between."""
    real: str = vars(sys)["_base_executable"]
    if command[0] == sys.executable != real:
        command = [real, *command[1:]]
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen(command, env=environment, **how)


def _start_detached(
    command: Sequence[str], environment: Mapping[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    away = {"stdin": subprocess.DEVNULL, "cwd": sys.base_prefix, "creationflags": _DETACHED}
    child = _start(command, environment, **away, **streams)
    child.returncode = 0  # nobody will wait for it, and Python need not warn of that
    return child


def run_detached(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], timeout: float
) -> None:
    """It returns once the program announces that it is in the background, or ends."""
    output = _start_detached(command, environment, stdout=subprocess.PIPE, stderr=log).stdout
    assert output is not None
    reader = threading.Thread(target=output.read, args=[1], daemon=True)
    reader.start()
    reader.join(timeout)
    if reader.is_alive():
        raise subprocess.TimeoutExpired(command, timeout)
    output.close()


def go_to_background() -> Callable[[], None]:
    def announce() -> None:
        os.write(sys.stdout.fileno(), b".")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    return announce


def start_orphan(command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    with open(log, "ab", opener=windows_files.open_private) as file:
        _start_detached(command, environment, stdout=file, stderr=file)


def run_in_our_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    child = _start(command, environment, close_fds=False)
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGBREAK):
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        return child.wait()


def end_as_child_did(status: int) -> int:
    return ctypes.c_int32(status).value  # a crash's status is too large for `sys.exit`


def end_group(leader: subprocess.Popen[str]) -> None:
    leader.terminate()
