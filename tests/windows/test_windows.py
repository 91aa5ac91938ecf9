"""The main job on Windows, or under Wine where WINE_PYTHON names a folder that wine.sh made.

It uses nothing from the other tests' support, which is written for Linux.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WINE = os.environ.get("WINE_PYTHON")
UNDER = [f"{WINE}/wine"] if WINE else []
PYTHON = f"{WINE}/python.exe" if WINE else sys.executable

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not WINE and sys.platform != "win32", reason="`make test-windows` runs it"),
]

LOADING = """
    import torch, tracer
    from torch.utils.data import DataLoader, Dataset

    class Clips(Dataset):
        def __len__(self):
            return 48
        def __getitem__(self, index):
            return torch.full((3,), 1e30 if index == 41 else 0.1 + index / 100)

    if __name__ == "__main__":
        tracer.install()
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in DataLoader(Clips(), 4, num_workers=1):
            optimizer.zero_grad()
            model(batch.pow(2)).mean().backward()  # line 17: caf\u00e9
            optimizer.step()
"""


def run(folder, *command, input=""):
    """Wine's services and a daemon keep the pipes open, so this does not wait for their end."""
    environment = {name: value for name, value in os.environ.items() if "NANDBG" not in name}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["OMP_NUM_THREADS"] = "1"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = subprocess.Popen([*UNDER, *map(str, command)], cwd=folder, env=environment, **pipes)
    out, errors = [], []
    readers = [
        threading.Thread(target=lines.extend, args=(stream,), daemon=True)
        for lines, stream in ((out, child.stdout), (errors, child.stderr))
    ]
    for reader in readers:
        reader.start()
    with child.stdin:
        child.stdin.write(input.encode())
    child.wait(400)
    for reader in readers:
        reader.join(0.5)
    texts = (b"".join(lines).decode(errors="replace") for lines in (out, errors))
    return subprocess.CompletedProcess(command, child.returncode, *texts)


def checkout_without_symlinks(target):
    """As git leaves one on Windows, where a link is a file that holds its target."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in filter(None, subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_symlink():
            (target / name).write_text(os.readlink(ROOT / name))
        elif (ROOT / name).exists():
            shutil.copy(ROOT / name, target / name)
    return target


def installed(folder, *how):
    """The Scripts folder of a new environment, which borrows this Python's packages."""
    made = run(folder, PYTHON, "-m", "venv", "--without-pip", "environment")
    assert made.returncode == 0, made.stderr
    packages = run(folder, PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    (folder / "environment/Lib/site-packages/borrowed.pth").write_text(packages.stdout)
    scripts = folder / "environment/Scripts"
    pip = [scripts / "python.exe", "-m", "pip", "install", "--no-index", "--no-deps"]
    done = run(folder, *pip, "--no-build-isolation", "--ignore-installed", *how)
    assert done.returncode == 0, done.stdout + done.stderr
    return scripts


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = checkout_without_symlinks(folder / "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True
    )
    [wheel] = source.glob("dist/*.whl")
    return installed(folder, wheel.relative_to(folder))


@pytest.fixture
def project(tmp_path, scripts):
    folder = tmp_path / "my r\u00e9sults"
    folder.mkdir()
    yield folder
    run(folder, scripts / "nandbg.exe", "daemon", "stop")


def answer(project, scripts, *arguments):
    done = run(project, scripts / "nandbg.exe", *arguments, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train(project, scripts, source):
    (project / "train.py").write_text(textwrap.dedent(source), encoding="utf-8")
    return run(project, scripts / "python.exe", "train.py")


def test_a_run_is_explained_queried_replayed_and_removed(project, scripts):
    shutil.copy(ROOT / "examples/reinforce_softmax_clip.py", project / "train.py")
    nandbg = scripts / "nandbg.exe"
    done = run(project, nandbg, "run", "--fail-on-harm", "train.py")
    assert done.returncode == 3, done.stderr
    assert done.stderr.count("using the slower Python probe") == 1
    assert "div in LogBackward0" in done.stderr
    why = answer(project, scripts, "why")
    assert (why["origin"]["node"], why["replays"][0]["outcome"]) == ("LogBackward0", "fails")
    assert answer(project, scripts, "replay")["outcome"] == "fails"
    prompt = run(project, nandbg, "repl", input="SELECT role FROM processes\r\ndamage\r\n")
    assert (prompt.returncode, "main" in prompt.stdout) == (0, True), prompt.stderr
    assert run(project, nandbg, "report", "-o", "report.html").returncode == 0
    [listed] = answer(project, scripts, "runs")
    assert (listed["state"], listed["verdict"]) == ("finished", "harmed")
    assert run(project, nandbg, "rm", listed["name"]).returncode == 0
    assert answer(project, scripts, "runs") == []
    rings, deadline = project / ".nandbg/rings", time.monotonic() + 60
    while any(rings.glob("*.gone")) and time.monotonic() < deadline:  # until the shipper lets go
        time.sleep(0.2)
    assert [one.suffix for one in rings.iterdir()] == [".lock"]


def test_a_sample_is_named_through_a_spawned_worker(project, scripts):
    done = train(project, scripts, LOADING)
    assert "nandbg: harmed" in done.stderr, done.stderr
    why = answer(project, scripts, "why")
    assert (why["origin"]["line"], why["samples"][0]["index"]) == (17, 41)
    assert why["samples"][0]["proved"]
    roles = answer(project, scripts, "query", "SELECT role FROM processes ORDER BY role")
    assert [row["role"] for row in roles] == ["loader", "main"]


def test_a_killed_run_s_ring_is_read(project, scripts):
    source = """
        import os, torch, tracer
        tracer.install()
        torch.ones(2).cumsum(0).log1p()
        os.kill(os.getpid(), 9)  # TerminateProcess
    """
    assert train(project, scripts, source).returncode == 9
    assert answer(project, scripts, "query", "SELECT op FROM ops ORDER BY id")[-1]["op"] == "log1p"
    assert answer(project, scripts, "runs")[0]["state"] == "killed"


def test_the_daemon_answers_only_with_a_key_that_only_its_user_can_read(project, scripts):
    assert answer(project, scripts, "daemon", "start")["running"]
    source = """
        import ctypes, pathlib, zmq
        from nandbg._base import platform
        from nandbg._format import wire
        [file] = pathlib.Path(".nandbg").glob("*.sock")
        address, key = platform.read_claim(file).split()
        for server_key in (None, zmq.curve_keypair()[0], key.encode()):
            with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
                socket.linger = 0
                if server_key:
                    socket.curve_serverkey = server_key
                    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.connect(address)
                socket.send(wire.encode("status", request=1))
                print(bool(socket.poll(3000)))
        security, dacl = ctypes.WinDLL("advapi32"), 4
        found, text = ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
        security.GetFileSecurityW(str(file), dacl, found, 4096, ctypes.byref(ctypes.c_ulong()))
        as_text = security.ConvertSecurityDescriptorToStringSecurityDescriptorW
        as_text(found, 1, dacl, ctypes.byref(text), None)
        print(address.startswith("tcp://127.0.0.1:"), text.value)
    """
    done = train(project, scripts, source)
    *answered, is_loopback, acl = done.stdout.split()
    assert (answered, is_loopback) == (["False", "False", "True"], "True"), done.stderr
    assert acl.count("(A;") - acl.count(";SY)") == 1  # Wine lists the system too


def test_a_checkout_without_symlinks_installs_as_editable(tmp_path):
    checkout_without_symlinks(tmp_path / "source")
    scripts = installed(tmp_path, "--editable", "source")
    (project := tmp_path / "project").mkdir()
    source = """
        import torch, tracer
        tracer.install()
        torch.zeros(2, requires_grad=True).log().sum().backward()
    """
    assert "nandbg: harmed" in train(project, scripts, source).stderr
    assert answer(project, scripts, "why")["origin"]["op"] == "log"
    answer(project, scripts, "daemon", "stop")
