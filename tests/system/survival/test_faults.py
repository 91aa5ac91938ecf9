"""Processes that die, daemons that hang, and stores that cannot be written."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import duckdb
import pytest
from programs import answer, clean_environment, exhaustive, nandbg, program, stop_daemon, wait_until
from tools import skip_unless_in_ci

from nandbg._reading.runs import OpenRun, find_run
from nandbg._store.client import Client, DaemonUnavailable, is_listening, start_daemon
from nandbg._store.layout import Store

pytestmark = [pytest.mark.slow, pytest.mark.long]

DEATHS = {
    "kill": ("os.kill(os.getpid(), 9)", -9),
    "term": ("os.kill(os.getpid(), 15)", -15),
    "segfault": ("ctypes.string_at(0)", -11),
    "exit": ("os._exit(3)", 3),
}
ACCOUNTS = """
    SELECT (SELECT count(*) FROM ops WHERE op = 'sum') AS sums,
        (SELECT count(*) - count(DISTINCT id) FROM ops) AS repeats,
        (SELECT coalesce(sum(records), 0) FROM gaps) AS lost"""


def accounts(store, run=None):
    with OpenRun(run or find_run(Store.at(store))) as source:
        return source.sql(ACCOUNTS).first()


def daemon_pid(store):
    with contextlib.suppress(DaemonUnavailable), Client(Store.at(store)) as client:
        return client.request("status")["pid"]
    return None


@pytest.mark.parametrize("death", ["kill", *map(exhaustive, list(DEATHS)[1:])])
def test_the_origin_is_read_from_the_ring_of_a_process_that_died_with_its_daemon(
    folder, python, frozen, death
):
    """The daemon is frozen throughout, so all that is known is in the ring."""
    call, status = DEATHS[death]
    frozen()
    source = program(f"""
    import ctypes, os, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tracer.install()
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.sqrt().sum().backward()
    optimizer.step()
    {call}
    """)
    result = python.run(folder, source, traced=False, NANDBG_DIR=str(folder / ".nandbg"))
    assert result.status == status
    assert "weight.sqrt()" in result.stderr  # it is said without the daemon too
    frozen(signal.SIGKILL)
    assert not list(folder.glob(".nandbg/*.duckdb"))
    why = answer(folder, "why")
    assert (why["origin"]["line"], why["reason"]) == (result.line("sqrt"), "infinite-slope")
    assert answer(folder, "runs")[0]["state"] == "killed"


def test_a_daemon_that_is_killed_again_and_again_comes_back_and_loses_nothing(folder, trainer):
    run, killed = trainer(), set()
    for _ in range(4):
        run.step(passes=100, filler=350)
        pid = wait_until(lambda: {daemon_pid(folder / ".nandbg")} - killed - {None}).pop()
        os.kill(pid, signal.SIGKILL)
        killed.add(pid)
    run.finish()
    assert accounts(folder / ".nandbg") == {"sums": 400, "repeats": 0, "lost": 0}


def test_a_frozen_daemon_stalls_nothing_and_what_it_missed_is_counted(folder, trainer, frozen):
    run = trainer()
    run.step()
    frozen()
    run.step(passes=1000, filler=900)  # more than the ring holds
    run.step(data=0)
    run.finish()
    assert any("harmed" in notice for notice in run.notices)
    frozen(signal.SIGCONT)
    tables = " + ".join(
        f"(SELECT count(*) FROM raw.{t})" for t in ("ops", "nodes", "gradients", "steps")
    )
    [stored] = answer(
        folder, "query", f"SELECT {tables} AS n, next_record - 1 AS made FROM raw.processes"
    )
    found = accounts(folder / ".nandbg")
    assert (found["repeats"], found["lost"] > 0) == (0, True)
    assert stored["n"] + found["lost"] == stored["made"]
    assert answer(folder, "why")["origin"].items() >= {"op": "log", "step": 2}.items()


@pytest.fixture
def small_disk(folder):
    disk = folder / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", disk], capture_output=True
    ).returncode:
        skip_unless_in_ci("mounting a small file system takes root")
    yield disk
    stop_daemon(Store.at(disk))
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with (disk / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free)
    assert shutil.disk_usage(disk).free == 0


def test_a_disk_that_fills_gives_one_warning_and_is_used_again_once_it_has_room(
    folder, trainer, small_disk
):
    store = {"NANDBG_DIR": str(small_disk)}
    run = trainer(**store)
    run.step(passes=100)
    assert accounts(small_disk)["sums"] == 100
    fill(small_disk)
    run.step(passes=200, filler=300)
    [warning] = wait_until(lambda: run.notices)
    assert "training goes on" in warning
    assert "no space left" in warning
    assert accounts(small_disk)["sums"] == 100
    why = answer(folder, "why", **store)
    assert (why["verdict"], "no space left" in why["explanation"]) == ("unknown", True)

    late = trainer(**store)
    late.step()
    late.finish()
    [warning] = late.notices
    assert "no space left" in warning
    why = answer(folder, "why", **store)
    assert (why["verdict"], "went untraced" in why["explanation"]) == ("unknown", True)

    (small_disk / "filler").unlink()
    run.finish()
    assert len(run.notices) == 1
    first = Store.at(small_disk).traces()[-1]
    assert accounts(small_disk, first) == {"sums": 300, "repeats": 0, "lost": 0}


def test_a_read_only_store_gives_one_warning_and_can_still_be_read(folder, trainer, small_disk):
    store = {"NANDBG_DIR": str(small_disk)}
    first = trainer(**store)
    first.step(data=0)
    first.finish()
    stop_daemon(Store.at(small_disk))
    wait_until(
        lambda: (
            subprocess.run(
                ["mount", "-o", "remount,ro", small_disk], capture_output=True
            ).returncode
            == 0
        )
    )
    second = trainer(**store)
    second.step()
    second.finish()
    [warning] = second.notices
    assert "read-only" in warning
    assert answer(folder, "why", **store)["origin"]["op"] == "log"


def test_a_deleted_store_gives_one_warning_and_harm_is_still_reported(folder, trainer):
    run = trainer()
    run.step()
    accounts(folder / ".nandbg")  # so that the file exists
    shutil.rmtree(folder / ".nandbg")
    run.step()
    wait_until(lambda: run.notices)
    run.step(data=0)
    run.finish()
    warning, harm = run.notices
    assert ("was deleted" in warning, "harmed" in harm) == (True, True)
    assert not (folder / ".nandbg").exists()


def test_tracers_that_start_together_over_a_stale_socket_and_lock_share_one_daemon(folder, trainer):
    store = Store.at(folder / ".nandbg")
    store.create()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(store.socket()))
    store.lock.write_text("1\n")
    runs = [trainer() for _ in range(3)]
    for run in runs:
        run.step(passes=100)
    for run in runs:
        run.finish()
        assert run.notices == []
    assert store.log.read_text().count("serves") == 1
    assert [accounts(store.folder, run)["sums"] for run in store.traces()] == [100] * 3


def test_records_wait_while_a_user_holds_the_run_open(folder, trainer):
    first = trainer(NANDBG_JOB="one")
    first.step()
    first.finish()
    with duckdb.connect(answer(folder, "runs")[0]["path"]):
        assert "held open by another program" in nandbg(folder, "why").stderr
        second = trainer(NANDBG_JOB="one")
        second.step()
        [warning] = wait_until(lambda: second.notices)
        assert "held open" in warning
    second.finish()
    assert accounts(folder / ".nandbg") == {"sums": 2, "repeats": 0, "lost": 0}


def test_a_daemon_of_another_version_is_named_and_can_be_stopped(folder, trainer):
    store = Store.at(folder / ".nandbg")
    store.create()
    older = """if True:
        import nandbg; nandbg.__version__ = "0.0.1"
        from nandbg._format import ring, wire; wire.VERSION = 0; ring._MAGIC += 1 << 56
        import nandbg.daemon.__main__"""
    subprocess.run([sys.executable, "-c", older, store.folder], env=clean_environment(), check=True)
    assert is_listening(store)
    run = trainer()
    run.step(data=0)
    run.finish()
    [warning] = [notice for notice in run.notices if "harmed" not in notice]
    assert "0.0.1" in warning
    assert "nandbg daemon stop" in warning
    assert answer(folder, "daemon", "stop")["running"] is False
    assert answer(folder, "why")["origin"]["op"] == "log"


def test_the_store_is_private_and_ignores_itself_in_git(folder, trainer):
    subprocess.run(["git", "init", "-q", folder], check=True)
    run = trainer()  # its umask is 0
    run.step()
    accounts(folder / ".nandbg")  # so that the file exists
    store = Store.at(folder / ".nandbg")
    files = [store.folder, store.socket(), *store.folder.rglob("*")]
    files = [file for file in files if not file.is_symlink()]  # a link has no mode of its own
    assert [file.name for file in files if file.stat().st_mode & 0o077] == [".gitignore"]
    assert b".nandbg" not in subprocess.check_output(["git", "status", "--short"], cwd=folder)


def test_a_daemon_waits_for_the_lock_of_one_that_is_exiting(folder):
    store = Store.at(folder / ".nandbg")
    store.create()
    with ThreadPoolExecutor() as pool, store.lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        starting = pool.submit(start_daemon, store)
        assert not wait([starting], timeout=3).done
        assert not is_listening(store)
        fcntl.flock(lock, fcntl.LOCK_UN)
        starting.result()
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_shipper_that_is_killed_comes_back(folder, trainer):
    run = trainer()
    run.step()
    accounts(folder / ".nandbg")  # so that the daemon runs
    [lock] = (folder / ".nandbg").glob("rings/*.lock")
    held = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    [shipper] = [row[4] for row in held if row[5].endswith(f":{lock.stat().st_ino}")]
    os.kill(int(shipper), signal.SIGKILL)
    run.step()
    run.finish()
    assert (run.notices, Store.at(folder / ".nandbg").rings()) == ([], [])
    assert accounts(folder / ".nandbg") == {"sums": 2, "repeats": 0, "lost": 0}


def test_a_program_that_closes_its_descriptors_is_not_taken_for_dead(train):
    result = train("""
        import os, pathlib
        from nandbg._format.ring import is_abandoned
        weight = torch.zeros(2, requires_grad=True)
        os.closerange(3, 256)
        [ring] = {line.split()[5] for line in open("/proc/self/maps") if "/rings/" in line}
        print(is_abandoned(pathlib.Path(ring)))
        weight.log().sum().backward()  # ORIGIN
        torch.optim.SGD([weight]).step()
    """)
    assert result.stdout == "False\n"
    result.assert_origin(op="log")
    assert str(result.why.explanation) in " ".join(result.stderr.split())
