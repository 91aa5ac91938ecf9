"""Running a program in our place, on Linux and macOS.

A signal does not say whether it was sent to this process alone, and so has to be passed on, or to
its group or job, in which case the program has it already. So a witness stands beside the program,
with every signal blocked. What it gets too was not for this process alone. Its command line ends as
the program's does, so that `pkill` takes both or neither. When its input ends, this process has
been killed, and it kills the program.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from nandbg._base.platform.common import KILLED_BY

assert sys.platform != "win32"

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
    return KILLED_BY - status


def end_group(leader: subprocess.Popen[str]) -> None:
    os.killpg(leader.pid, signal.SIGTERM)
