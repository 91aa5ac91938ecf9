"""The prompt on a real terminal, and with piped input."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pyte
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
REPL = [
    sys.executable,
    "-c",
    "from nandbg._store import Store\n"
    "from nandbg.repl._prompt import run_prompt\n"
    "from nandbg.repl._session import Session\n"
    "raise SystemExit(run_prompt(Session(Store.at(), None, 'table')))",
]


class Terminal:
    def __init__(self, env):
        self.screen = pyte.Screen(80, 240)
        self.child = pexpect.spawn(REPL[0], REPL[1:], env=env, cwd=ROOT, dimensions=(240, 80))
        self.screen.write_process_input = self.child.send  # answers cursor position requests
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_for(self, wanted, *, then="nandbg>"):
        deadline = time.monotonic() + 30
        while wanted not in (text := self.text) or not text.endswith(then):
            assert time.monotonic() < deadline, text
            if self.child.expect([r"(?s).+", pexpect.TIMEOUT], timeout=0.1) == 0:
                self._stream.feed(self.child.after)

    def ask(self, line, wanted):
        self.child.send(line + "\r")
        self.wait_for(wanted)

    def colours(self):
        return {char.fg for line in self.screen.buffer.values() for char in line.values()}

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        return self.child.wait()


@pytest.fixture
def env(training_store, tmp_path):
    ours = {"NANDBG_DIR": str(training_store.folder), "XDG_STATE_HOME": str(tmp_path)}
    return {**os.environ, **ours, "TERM": "xterm", "NO_COLOR": ""}


@pytest.fixture
def start(env):
    terminals = []

    def start(**changes):
        terminals.append(Terminal({**env, **changes}))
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
