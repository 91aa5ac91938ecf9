"""A Slurm job on two nodes and a login node, which share a store and have no network between them.

Each node has a process namespace, so its daemon is killed as its task ends, as under Slurm.
"""

import json
import subprocess
import sys

import pytest
from namespaces import loopback_only
from programs import NANDBG, clean_environment, nandbg, program

from nandbg._store.layout import Store

pytestmark = [pytest.mark.slow, pytest.mark.long]

TRAIN = program("""
    import os, sys
    tracer.install()
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.01)
    for line in sys.stdin:
        (weight * float(line)).sqrt().sum().backward()
        optimizer.step()
        if float(line) == 9:
            os.kill(os.getpid(), 9)
        print("stepped", flush=True)
""")


def on(host):
    own = ["unshare", "--uts", "--pid", "--fork", "--kill-child"]
    return [*loopback_only(), *own, "sh", "-c", f'hostname {host} && "$@"; exit $?', "sh"]


class Task:
    def __init__(self, folder, number, **variables):
        job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "ppo", "SLURM_STEP_ID": "0"}
        job |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(number), **variables}
        (folder / "train.py").write_text(TRAIN)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command, environment = (
            [*on(f"node{number}"), sys.executable, "train.py"],
            clean_environment(**job),
        )
        self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)

    def step(self, data=1):
        print(data, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def finish(self):
        return self.process.communicate(timeout=60)[1]


@pytest.fixture
def start(folder):
    tasks = []
    yield lambda *args, **kwargs: tasks.append(Task(folder, *args, **kwargs)) or tasks[-1]
    for task in tasks:
        task.process.kill()


def from_login(folder, *arguments):
    done = nandbg(folder, *arguments, "--format", "json", under=on("login"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def processes(folder):
    rows = from_login(folder, "query", "SELECT rank, host, state FROM processes ORDER BY rank")
    return [tuple(row.values()) for row in rows]


def test_one_run_is_explained_from_the_login_node_during_the_job_and_after_it(folder, start):
    first = start(0)
    first.step()
    assert processes(folder) == [(0, "node0", "running")]
    second = start(1)
    second.step()
    second.step(0)
    during = from_login(folder, "why")
    assert (during["origin"]["rank"], during["origin"]["node"]) == (1, "SqrtBackward0")
    assert "still recording" in nandbg(folder, "rm", "ppo-77", under=on("login")).stderr
    assert len(Store.at(folder / ".nandbg").rings()) == 2

    assert "div in SqrtBackward0" in second.finish()  # the other node's daemon explained it
    assert first.finish() == ""
    assert from_login(folder, "why")["origin"] == during["origin"]
    assert processes(folder) == [(0, "node0", "finished"), (1, "node1", "finished")]
    assert list(folder.glob(".nandbg/rings/*.ring")) == []

    start(0, SLURM_RESTART_COUNT="1").finish()
    later, earlier = from_login(folder, "runs")
    assert later["name"] == earlier["name"] == "ppo-77"
    [note] = from_login(folder, "why")["notes"]
    assert from_login(folder, "why", "--run", note.split()[-1])["origin"] == during["origin"]


def test_a_job_outlives_its_keeper_and_nothing_is_lost_when_both_nodes_are_killed(folder, start):
    first = start(0)
    first.step()
    assert processes(folder) == [(0, "node0", "running")]
    second = start(1)
    second.step()
    first.step(9)
    second.step()
    assert processes(folder)[0] == (0, "node0", "killed")
    second.step(9)
    steps = "SELECT rank, count(*) AS steps FROM steps GROUP BY rank ORDER BY rank"
    assert [row["steps"] for row in from_login(folder, "query", steps)] == [2, 3]
    assert processes(folder) == [(0, "node0", "killed"), (1, "node1", "killed")]


def test_torchrun_under_nandbg_run_on_each_host_makes_one_run(folder):
    (folder / "train.py").write_text(
        program("""
            import os
            weight = nn.Parameter(torch.ones(2))
            (weight * (os.environ["RANK"] == "0")).sqrt().sum().backward()
            torch.optim.SGD([weight], 0.01).step()
        """)
    )
    on_each = """
        for n in 0 1; do
            unshare --uts sh -c 'hostname node$0; "$@" --node-rank=$0 train.py
                echo $? >$0.status' $n "$@" &
        done; wait"""
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [*on("switch"), "sh", "-c", on_each, "sh", NANDBG, "run", "--fail-on-harm", *torchrun]
    done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True)
    assert (folder / "1.status").read_text() == "3\n", done.stderr
    assert [run["verdict"] for run in from_login(folder, "runs")] == ["harmed"]
    assert processes(folder) == [(0, "node0", "finished"), (1, "node1", "finished")]
