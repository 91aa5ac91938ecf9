"""Windows: files, locks and the local socket.

Python opens a file so that nobody can rename or delete it meanwhile, and ignores its mode. So the
store's files are opened here, shared for all purposes and with this user alone in their ACL.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import msvcrt
import os
import sys
import time
from collections.abc import Iterator
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, LPWSTR
from pathlib import Path
from typing import IO, Any

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.GetCurrentProcess.restype = HANDLE

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_SHARE_ALL = 7
_CREATE_NEW, _CREATE_ALWAYS, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 2, 3, 4
_DELETE_ON_CLOSE = 0x0400_0000
_SHARING_VIOLATION, _LOCK_VIOLATION = 32, 33
_AT_ONCE, _EXCLUSIVE = 1, 2
_LOCKED_BYTE = 2**31 - 2  # past the end, since a lock also stops others from reading
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_POLL_SECONDS = 0.01


class _Attributes(ctypes.Structure):
    """SECURITY_ATTRIBUTES."""

    _fields_ = (("length", DWORD), ("descriptor", LPVOID), ("is_inherited", BOOL))


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


@functools.cache
def _for_this_user() -> _Attributes:
    token, user, sid, descriptor = HANDLE(), (LPVOID * 32)(), LPWSTR(), LPVOID()
    process, by_address = HANDLE(_kernel.GetCurrentProcess()), ctypes.byref
    _check(_security.OpenProcessToken(process, _TOKEN_QUERY, by_address(token)))
    size = ctypes.sizeof(user)
    _check(_security.GetTokenInformation(token, _TOKEN_USER, user, size, by_address(DWORD())))
    _kernel.CloseHandle(token)
    _check(_security.ConvertSidToStringSidW(LPVOID(user[0]), by_address(sid)))
    parse = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(f"D:P(A;;FA;;;{sid.value})", 1, by_address(descriptor), None))
    return _Attributes(ctypes.sizeof(_Attributes), descriptor, False)


def _handle(path: str | Path, access: int, creation: int, flags: int = 0) -> int:
    private = ctypes.byref(_for_this_user())
    handle: int = _kernel.CreateFileW(
        os.fspath(path), DWORD(access), _SHARE_ALL, private, creation, flags, None
    )
    if handle != HANDLE(-1).value:
        return handle
    cause = ctypes.WinError(code := ctypes.get_last_error())
    raise OSError(errno.EAGAIN if code == _SHARING_VIOLATION else cause.errno, cause.strerror, path)


def open_private(path: str | Path, flags: int) -> int:
    creation = _OPEN_EXISTING
    if flags & os.O_CREAT:
        over = _CREATE_ALWAYS if flags & os.O_TRUNC else _OPEN_ALWAYS
        creation = _CREATE_NEW if flags & os.O_EXCL else over
    access = _READ | (_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
    kept = os.O_NOINHERIT | flags & os.O_APPEND
    return msvcrt.open_osfhandle(_handle(path, access, creation), kept)


def discard(path: Path) -> None:
    """A mapped file cannot be deleted. So it loses its name now, and goes with its last handle."""
    gone = path.with_name(f"{os.urandom(8).hex()}.gone")
    with contextlib.suppress(FileNotFoundError):
        path.rename(gone)
    for one in path.parent.glob("*.gone"):
        with contextlib.suppress(OSError):
            _kernel.CloseHandle(HANDLE(_handle(one, _DELETE, _OPEN_EXISTING, _DELETE_ON_CLOSE)))


def claim(path: Path, text: str) -> str:
    """A symbolic link takes a privilege here, but a rename never replaces a file."""
    unfinished = path.with_name(f".{os.urandom(8).hex()}")
    unfinished.write_text(text, encoding="utf-8")
    try:
        unfinished.rename(path)
    except FileExistsError:
        unfinished.unlink()
    return read_claim(path)


def read_claim(path: Path) -> str:
    with open(path, encoding="utf-8", opener=open_private) as file:
        return file.read()


def has_input(descriptor: int, seconds: float) -> bool:
    handle, waiting = HANDLE(msvcrt.get_osfhandle(descriptor)), DWORD()
    deadline = time.monotonic() + seconds
    # It fails for a file, and for a pipe that has ended.
    while _kernel.PeekNamedPipe(handle, None, 0, None, ctypes.byref(waiting), None) and not waiting:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def allocate(file: IO[bytes], size: int) -> None:
    file.truncate(size)  # NTFS leaves holes only in a file that asks for them


def map_file(file: IO[bytes], size: int) -> mmap.mmap:
    return mmap.mmap(file.fileno(), size)


def prefault(memory: mmap.mmap, start: int, end: int) -> None:
    pass


# Locks


class Lock:
    """A handle, which `os.close` cannot reach."""

    def __init__(self, handle: int) -> None:
        self._handle = HANDLE(handle)

    def close(self) -> None:
        _kernel.CloseHandle(self._handle)


def _lock(handle: int, how: int) -> bool:
    overlapped = (DWORD * 8)(0, 0, 0, 0, _LOCKED_BYTE)
    is_taken = _kernel.LockFileEx(HANDLE(handle), how, 0, 1, 0, overlapped)
    _check(is_taken or ctypes.get_last_error() == _LOCK_VIOLATION)
    return bool(is_taken)


def hold_lock(path: Path) -> Lock:
    _lock(handle := _handle(path, _READ | _WRITE, _OPEN_EXISTING), _EXCLUSIVE)
    return Lock(handle)


def try_lock(path: Path) -> IO[bytes] | None:
    file = open(path, "ab", opener=open_private)  # noqa: SIM115
    if _lock(msvcrt.get_osfhandle(file.fileno()), _EXCLUSIVE | _AT_ONCE):
        return file
    file.close()
    return None


def is_lock_held(path: Path) -> bool:
    with open(path, "rb", opener=open_private) as file:
        return not _lock(msvcrt.get_osfhandle(file.fileno()), _AT_ONCE)


def is_open_in_duckdb(path: Path) -> bool:
    """DuckDB shares a file with no writer."""
    try:
        os.close(open_private(path, os.O_RDWR))
    except BlockingIOError:
        return True
    return False


# The socket between processes on one machine
#
# ZeroMQ has only TCP here, and any user can reach a port on the loopback. But a CURVE handshake
# cannot begin without the server's public key, which is never sent. So the socket's path is a
# private file with the port and that key, and it is locked while the daemon listens.


def socket_path(wanted: Path, unique_name: str) -> Path:
    return wanted


@contextlib.contextmanager
def bound(router: Any, path: Path) -> Iterator[None]:
    import zmq

    public, router.curve_secretkey = zmq.curve_keypair()
    router.curve_server = True
    router.bind("tcp://127.0.0.1:*")
    discard(path)
    with open(path, "xb", opener=open_private) as file:
        file.write(b"%b %b" % (router.last_endpoint, public))
    with contextlib.closing(hold_lock(path)):
        yield


def connect(dealer: Any, path: Path) -> None:
    """With no daemon it connects to nothing, and the request shows that."""
    import zmq

    with contextlib.suppress(FileNotFoundError, ValueError):
        address, key = read_claim(path).split()
        dealer.curve_serverkey = key.encode()
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.connect(address)


def is_listening(path: Path) -> bool:
    try:
        return is_lock_held(path)
    except OSError:
        return False
