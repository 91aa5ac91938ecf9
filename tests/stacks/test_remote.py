"""A daemon on another host. Each host is a network namespace with a folder of its own."""

import shutil
import stat
import subprocess

import pytest
from namespaces import Link
from programs import NANDBG, answer, clean_environment, nandbg, program, wait_until

pytestmark = pytest.mark.slow

ADDRESS = f"tcp://{Link.ADDRESSES[0]}:7420"
TRAIN = """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while size := input():
        for _ in range(50):
            optimizer.zero_grad()
            model(torch.full((2, 4), float(size)).log()).mean().backward()
            optimizer.step()
        print("done", flush=True)
"""


class Hosts:
    """A listening daemon on one host, and a pod with its key on the other."""

    def __init__(self, link, server):
        self.link, self.server, self.pod = link, server, server / "pod"
        self.pod.mkdir()
        assert nandbg(server, "keys", "-o", "pod/client.key").returncode == 0
        started = answer(server, "daemon", "start", "--listen", ADDRESS, under=link.on(0))
        assert started["listening"] == [ADDRESS]
        self.settings = {"NANDBG_ADDRESS": ADDRESS, "NANDBG_KEY": "client.key"}

    def from_the_pod(self, *arguments, run=answer, **options):
        return run(self.pod, *arguments, under=self.link.on(1), **self.settings | options)


@pytest.fixture
def hosts(folder):
    link = Link()
    yield Hosts(link, folder)
    nandbg(folder, "daemon", "stop", under=link.on(0))  # each host has its own
    link.close()


def test_a_cut_link_stalls_nothing_and_loses_nothing(hosts, tmp_path):
    (hosts.pod / "train.py").write_text(program(TRAIN))
    trainer = subprocess.Popen(
        [*hosts.link.on(1), NANDBG, "run", "train.py"],
        cwd=hosts.pod,
        env=clean_environment(**hosts.settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )

    def train(size):
        print(size, file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "done\n"

    def steps():
        return [run["steps"] for run in answer(hosts.server, "runs")]

    train(1)
    wait_until(lambda: steps() == [50])
    hosts.link.set("down")
    train(2)
    train(0)  # waits for a diagnosis that cannot come
    assert steps() == [50]
    hosts.link.set("up")
    wait_until(lambda: steps() == [150])
    _, notices = trainer.communicate("\n")
    assert "nandbg: harmed" in notices

    [run] = hosts.from_the_pod("runs")
    assert (run["state"], run["lost_records"]) == ("finished", 0)
    assert hosts.from_the_pod("why")["origin"].items() >= {"op": "log", "step": 100}.items()
    counts = "SELECT count(*) AS all, count(DISTINCT step) AS different FROM steps\n"
    assert hosts.from_the_pod("repl", input=counts) == [{"all": 150, "different": 150}]
    assert not [*hosts.pod.rglob("*.ring"), *hosts.pod.rglob("*.duckdb")]

    [trace] = (hosts.server / ".nandbg").glob("*.duckdb")
    wait_until(lambda: not trace.with_suffix(".duckdb.wal").exists())
    (hosts.pod / "train.py").unlink()
    (laptop := tmp_path / "laptop").mkdir()
    shutil.copy(trace, laptop / "copy.duckdb")
    assert "float(size)).log()" in nandbg(laptop, "why", "--run", "copy.duckdb").stdout


def test_launches_of_one_job_are_one_run_even_if_they_end_while_the_link_is_down(hosts):
    (hosts.pod / "train.py").write_text("import torch; torch.ones(1)")
    launch = {"run": nandbg, "NANDBG_JOB": "job-1"}
    assert hosts.from_the_pod("run", "train.py", NANDBG_DIR="first", **launch).stderr == ""
    hosts.link.set("down")
    assert "waits on this disk" in hosts.from_the_pod("run", "train.py", **launch).stderr
    hosts.link.set("up")
    assert hosts.from_the_pod("query", "SELECT count(*) AS n FROM processes") == [{"n": 2}]


def test_an_unknown_client_is_refused_and_told_so(hosts):
    key = hosts.pod / "client.key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert hosts.from_the_pod("runs") == []
    shutil.copy(key, hosts.pod / "old.key")
    assert "--force" in nandbg(hosts.server, "keys", "-o", key).stderr
    nandbg(hosts.server, "keys", "-o", key, "--force")
    nandbg(hosts.pod, "keys", "-o", "stranger.key", NANDBG_DIR="another")
    for name, words in {
        "old": "refused the key",
        "stranger": "another daemon",
        "no": "cannot read",
    }.items():
        refused = hosts.from_the_pod("runs", run=nandbg, NANDBG_KEY=f"{name}.key")
        assert (refused.returncode, words in refused.stderr) == (1, True), refused.stderr
    (hosts.pod / "train.py").write_text("import torch; print(torch.ones(1))")
    trained = hosts.from_the_pod("run", "train.py", run=nandbg, NANDBG_KEY="old.key")
    assert (trained.returncode, trained.stdout) == (0, "tensor([1.])\n")
    assert "refused the key" in trained.stderr
    assert hosts.from_the_pod("runs", NANDBG_DIR="clean") == []


def test_tcp_needs_keys_and_a_well_formed_address(folder):
    assert (
        "nandbg keys"
        in nandbg(folder, "daemon", "start", "--listen", "tcp://127.0.0.1:7420").stderr
    )
    assert "tcp://HOST:PORT" in nandbg(folder, "why", "--address", "somewhere").stderr
    assert answer(folder, "daemon", "status")["running"] is False
