"""The prompt on a real terminal, and with piped input."""

import os
import subprocess
import time

import pytest
from programs import NANDBG, ROOT
from terminal import Terminal

pytestmark = pytest.mark.slow

REPL = [NANDBG, "repl"]


@pytest.fixture
def env(training_store, tmp_path):
    ours = {"NANDBG_DIR": str(training_store.folder), "XDG_STATE_HOME": str(tmp_path)}
    return {**os.environ, **ours, "TERM": "xterm", "NO_COLOR": ""}


@pytest.fixture
def start(env):
    terminals = []

    def start(**changes):
        terminals.append(Terminal(REPL, {**env, **changes}, ROOT))
        terminals[-1].wait_for("Ctrl-D leaves")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.child.close(force=True)


def test_a_conversation(start):
    terminal = start()
    terminal.ask("frist op", "Did you mean `first`?")
    terminal.ask("first op producing NaN in backward at step 2", "probs.log()")
    terminal.ask(".tables", "node_edges")
    terminal.ask("from range(1000)", "Showing 200 of 1,000 rows")
    assert terminal.leave("\x04") == 0


def test_ctrl_c_cancels_the_line_and_the_query(start):
    terminal = start()
    terminal.child.send("half a sent\x03")
    terminal.wait_for("cancelled")
    slow = "select sum(hash(range)) from range(1000000000000)"
    terminal.child.send(slow + "\r")
    terminal.wait_for(slow, then=slow)
    time.sleep(1)
    terminal.child.sendintr()
    terminal.wait_for("cancelled", then="cancelled\nnandbg>")
    terminal.ask("select 6 * 7", "42")
    assert terminal.leave("quit\r") == 0


def test_tab_completes_and_history_outlives_the_prompt(start):
    first = start()
    first.child.send("first op prod\t")
    first.wait_for("first op", then="producing")
    first.ask(" nan", "LogBackward0")
    assert "red" in first.colours()
    first.leave("\x04")

    second = start(NO_COLOR="1")
    second.child.send("\x1b[A")
    second.wait_for("first op", then="producing nan")
    second.ask("", "LogBackward0")
    assert second.colours() == {"default"}


def test_an_unusable_state_folder_only_loses_the_history(start, tmp_path):
    (tmp_path / "file").touch()
    terminal = start(XDG_STATE_HOME=str(tmp_path / "file"))
    terminal.ask("select 6 * 7", "42")
    assert terminal.leave("\x04") == 0


def piped(env, data):
    return subprocess.run(REPL, input=data, env=env, cwd=ROOT, capture_output=True, check=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_lines_all_run_without_a_cap(env, encoding):
    lines = "# comment\r\n\r\n-- comment\r\ncount ops\r\nfrom range(300)\r\nquit\r\nnonsense"
    done = piped(env, lines.encode(encoding))
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.split()[:3] == [b"count", b"-----", b"29"]
    assert done.stdout.split()[-1] == b"299"


def test_a_failing_piped_line_sets_the_status_but_stops_nothing(env):
    done = piped(env, b"ops named \xff\ncount ops\n")
    assert done.returncode == 1
    assert done.stderr.startswith(b"error: this is not printable UTF-8")
    assert b"29" in done.stdout
