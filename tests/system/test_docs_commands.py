"""Every command that the README and the docs show is run, page by page.

All but the queries run in a namespace with only loopback, since one page starts a daemon that
listens.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from namespaces import loopback_only
from programs import NANDBG, ROOT, clean_environment, program, stop_daemon
from tools import tool

from nandbg._cli.main import main
from nandbg._store.layout import Store

pytestmark = [pytest.mark.slow, pytest.mark.long]

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Installing has tests of its own, and the others name a host that is not there.
NOT_RUN = ("pip install", "kubectl cp", "export NANDBG_")
EXAMPLE = ROOT / "examples" / "actor_critic.py"
# The example's figures depend on the CPU's kernels. Where its weights come out, untraced, as they
# did for the docs, every figure must match. Update this when you paste new figures there.
FINGERPRINT = """
import zlib
weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
print(zlib.crc32(weights.numpy().tobytes()))
"""
DOCS_FINGERPRINT = "1452044159"
# What the reference pages' examples assume: line 14, op 8812, an encoder, harm at step 412, and a
# step 1200.
TRAIN = program("""
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(2, 1))
    policy = Policy()
    optimizer = torch.optim.SGD(policy.parameters(), 0.01)
    tracer.watch("entropy", 1)
    torch._foreach_add([torch.ones(1)] * 9000, 1)

    for step in range(414):
        optimizer.zero_grad()
        scale = policy.encoder(torch.ones(2)).exp() * (step != 412)
        scale.sqrt().sum().backward()
        optimizer.step()
    tracer.step(1200)
    torch.ones(1).sum()
""")


@pytest.fixture(scope="module")
def project(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    result = python.run(folder, TRAIN, NANDBG_DIR=str(folder / ".nandbg"), RANK="1")
    stop_daemon(Store.at(folder / ".nandbg"))
    shutil.copy(result.path, folder / "run.duckdb")
    (folder / "package").mkdir()
    # A page shows nothing of what these do, and importing torch would take seconds each time.
    for name in ("train.py", "train_ppo.py", "package/train.py"):
        (folder / name).write_text("")
    (folder / "queries.txt").write_text("count ops\n")
    shutil.copytree(EXAMPLE.parent, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def rounds_as_the_docs_did(python, tmp_path_factory):
    source = EXAMPLE.read_text().replace("range(400)", "range(240)") + FINGERPRINT
    result = python.run(tmp_path_factory.mktemp("fingerprint"), source, traced=False)
    assert result.status == 0, result.stderr
    return result.stdout.splitlines()[-1] == DOCS_FINGERPRINT


def commands_in(language, block):
    """Each shell command, with the output that is shown for it."""
    if language == "nandbg":
        return [(query(line), "") for line in block.splitlines()]
    if language == "python" and "nandbg.open" in block:
        return [(shlex.join([sys.executable, "-c", block]), "")]
    if language == "console":
        parts = re.split(r"(?m)^(\$|nandbg>) (.*)\n", block)[1:]
        return [
            (text if prompt == "$" else query(text), shown)
            for prompt, text, shown in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        ]
    return [(line, "") for line in block.splitlines()] if language == "sh" else []


def query(text):
    return shlex.join(["nandbg", "query", text])


def run(command, capsys):
    """Returns its status and all that it printed."""
    if command.startswith("nandbg query"):  # there are many, and a process costs a second
        return main(shlex.split(command)[1:]), "".join(capsys.readouterr())
    if "--listen" in command:  # a query may have started a daemon outside any namespace
        stop_daemon(Store.at(Path.cwd() / ".nandbg"))
    if command.startswith("dot"):
        tool("dot")
    if "--fail-on-harm" in command:  # it fails for a program that gave it nothing to judge
        Path("train.py").write_text("import torch\ntorch.ones(1).sum()\n")
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo")
    environment["PATH"] = f"{Path(NANDBG).parent}:{environment['PATH']}"
    done = subprocess.run(
        [*loopback_only(), "sh", "-c", command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    return done.returncode, done.stdout


def is_shown(shown, printed):
    """Character for character, but `...` stands for some lines, or for the rest of one."""
    pattern = ""
    for line in shown.strip("\n").splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*"
        elif line.endswith(" ..."):
            pattern += re.escape(line.removesuffix("...")) + r".*\n"
        else:
            pattern += re.escape(line) + r" *\n"
    return re.fullmatch(pattern, printed.rstrip("\n") + "\n") is not None


def is_roughly_shown(shown, printed):
    """Other rounding moves the figures, and with them a few of the words and rows."""
    wanted, found = (set(re.findall(r"\w+\.py:\d+|[A-Za-z_]{2,}", t)) for t in (shown, printed))
    return len(wanted - found) <= len(wanted) / 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_run_and_print_what_is_shown(
    page, project, folder, rounds_as_the_docs_did, monkeypatch, capsys
):
    shutil.copytree(project, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.sock"))
    monkeypatch.chdir(folder)
    monkeypatch.delenv("COLUMNS", raising=False)
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
        assert language in ("sh", "console", "nandbg", "python", "diff", "dockerfile", "text")
        if language == "diff":
            script = folder / EXAMPLE.name
            for old, new in re.findall(r"(?m)^-(.*)\n\+(.*)", block):
                assert old in script.read_text()
                script.write_text(script.read_text().replace(old, new))
        for command, shown in commands_in(language, block):
            if command.startswith(NOT_RUN):
                continue
            status, printed = run(command, capsys)
            is_training = command.startswith("nandbg run")
            assert status == 0 or (is_training and "nandbg: harmed" in printed), (command, printed)
            if not shown:
                continue
            if is_training:  # the tracer's own report may follow the program's last words
                shown = shown.rstrip("\n") + "\n..."
            if rounds_as_the_docs_did:
                assert is_shown(shown, printed), f"{command}\n{printed}"
            else:
                warnings.warn(
                    "this CPU rounds differently: the docs' figures go unchecked", stacklevel=1
                )
                assert is_roughly_shown(shown, printed), f"{command}\n{printed}"


def test_a_wrong_figure_or_a_missing_line_is_noticed():
    printed = "harmed at step 248\n  --> train.py:23\nhelp  Keep it above 0.\n"
    assert is_shown("harmed at step 248\n...\nhelp  Keep ...\n", printed)
    assert not is_shown("harmed at step 249\n...\n", printed)
    assert not is_shown("harmed at step 248\nhelp  Keep ...\n", printed)
