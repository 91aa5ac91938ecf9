"""Building the native probe, once for each torch, Python and version of its source.

A wheel may carry some that are built already, and those are tried first.

A build happens in a folder of its own and is renamed into place, so one that is killed leaves
nothing that a later process could load. The lock only saves work, and dies with its holder.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._base.notices import log_swallowed, notice, swallowing
from nandbg.tracer._probes.native import constants

CHECKSUM = ".sha256"  # the suffix of the file beside each library
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_MODULE = f"{__package__}.nandbg_native"
_BUILD_SECONDS = 600.0  # several times what it takes, for a machine that is training meanwhile
_RETRY_SECONDS = 24 * 3600.0  # after a failed build, unless one is asked for by name
# Between two ops, torch and Python push the probe out of the CPU's caches and predictors, so each
# call is paid in full. Torch's headers alone use up GCC's usual allowance. Clang ignores these.
_INLINING = {
    "inline-unit-growth": 1000,
    "large-function-growth": 2000,
    "large-stack-frame-growth": 5000,
    "max-inline-insns-single": 1500,
    "max-inline-insns-auto": 200,
    "early-inlining-insns": 120,
}


def library_path() -> Path:
    """Where this machine keeps the probe that it has built."""
    name = _name((torch.version.git_version, _TORCH, [*_flags(), *_includes()]))
    return platform.cache_folder() / name / "nandbg_native.so"


def prebuilt_path() -> Path:
    """Where a wheel has the probe that fits, if it has one. Its name depends on no path."""
    return _SOURCES / "prebuilt-probes" / f"{_name((torch.version.git_version, _flags()))}.so"


def load(insist: bool) -> ModuleType:
    """The extension, built if need be. NandbgError says why there is none."""
    if _is_whole(prebuilt := prebuilt_path()):
        with swallowing("loading the wheel's probe", ImportError):  # as with an older C++ library
            return _imported(prebuilt)
    try:
        return _imported(built(insist))
    except ImportError as error:
        raise NandbgError(f"cannot load it: {error}") from None


def built(insist: bool) -> Path:
    if "MSC v." in sys.version:  # no other compiler's code could call this torch
        raise NandbgError("nandbg cannot build it on Windows")
    path = library_path()
    try:
        if not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _turn(path.with_name("lock")):
                if not _is_whole(path):
                    _build_unless_it_just_failed(path, insist)
    except OSError as error:
        raise NandbgError(
            f"cannot build it in {path.parent}: {reason_of(error)}; set XDG_CACHE_HOME to a "
            "folder that you can write to"
        ) from None
    return path


def _name(particulars: object) -> str:
    digest = hashlib.sha256(repr(particulars).encode())
    digest.update(constants.header().encode())
    for source in sorted((*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp"))):
        digest.update(source.read_bytes())
    python = sysconfig.get_config_var("SOABI")
    return f"torch-{torch.__version__}-{python}-{digest.hexdigest()[:16]}"


@functools.cache
def _imported(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[_MODULE] = module  # so that it can be imported where its stub lies
    return module


def _is_whole(path: Path) -> bool:
    """Loading a truncated library would crash the program."""
    try:
        return path.with_suffix(CHECKSUM).read_text() == _checksum(path)
    except (OSError, ValueError):
        return False


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextlib.contextmanager
def _turn(lock: Path) -> Iterator[None]:
    import filelock  # slow to import, and needed only for a build

    turn = filelock.FileLock(lock)
    try:
        try:
            turn.acquire(blocking=False)
        except filelock.Timeout:
            notice("waiting for another process to build the native probe")
            turn.acquire(timeout=_BUILD_SECONDS)
    except filelock.Timeout:
        raise NandbgError(f"another process has held {lock} for too long") from None
    except (NotImplementedError, OSError) as error:  # no locks here: each process builds its own
        log_swallowed(error, "locking the native probe's build")
    try:
        yield
    finally:
        turn.release()


def _build_unless_it_just_failed(path: Path, insist: bool) -> None:
    log = path.with_name("failed.log")
    failure = NandbgError(f"it did not compile; see {log}, and run `nandbg doctor` to try again")
    if not insist and log.exists() and time.time() - log.stat().st_mtime < _RETRY_SECONDS:
        raise failure
    compiler = _compiler()
    notice(f"building the native probe for torch {torch.__version__}; this happens once")
    for leftover in path.parent.glob("build-*"):  # of a build that was killed
        if time.time() - leftover.stat().st_mtime > _BUILD_SECONDS:
            shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=path.parent) as folder:
        library, checksum = Path(folder, path.name), Path(folder, "checksum")
        Path(folder, constants.HEADER_NAME).write_text(constants.header())
        sources = map(str, sorted(_SOURCES.glob("*.cpp")))
        command = [*compiler, *_flags(), *_includes(), f"-I{folder}", *sources, *_libraries()]
        if (output := _failure_of([*command, "-o", str(library)])) is not None:
            log.write_text(f"{shlex.join(command)}\n{output}")
            raise failure
        checksum.write_text(_checksum(library))
        library.rename(path)
        checksum.rename(path.with_suffix(CHECKSUM))
    log.unlink(missing_ok=True)


def _failure_of(command: list[str]) -> str | None:
    """The command only starts the compiler proper, so they get a group in which to be ended."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output, _ = process.communicate(timeout=_BUILD_SECONDS)
        except subprocess.TimeoutExpired as error:
            return str(error)
        finally:
            if process.poll() is None:
                platform.end_group(process)
    return output if process.returncode else None


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            break
    else:
        raise NandbgError(f"there is no C++ compiler ({chosen[0] if chosen else 'g++ or clang++'})")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise NandbgError("Python's headers are missing (the python3-dev package has them)")
    return command


def _includes() -> list[str]:
    # conda keeps headers here. Without any, environments that share a torch share a build.
    own = [Path(sys.prefix, "include")] if any(Path(sys.prefix, "include").glob("*.h")) else []
    folders = (_TORCH / "include", *own, sysconfig.get_path("include"))
    return [f"-isystem{folder}" for folder in folders]


def _flags() -> list[str]:
    return [
        *("-std=c++20", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt"),
        *("-Wall", "-Wextra"),
        *(f"--param={name}={value}" for name, value in _INLINING.items()),
        "-DNDEBUG",  # RecordFunction's layout depends on it
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def _libraries() -> list[str]:
    folders = (_TORCH / "lib", Path(sys.prefix, "lib"))  # conda keeps some in the second
    return platform.extension_link_flags(folders, ("c10", "torch_cpu", "torch_python"))
