"""Jobs that span two machines. The daemon is on the near one, and the origin on the far one."""

import contextlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import time

import pytest
from namespaces import RAY_OFFLINE, Link, Machine
from programs import MARK, NANDBG, answer, clean_environment, nandbg, program, wait_until

pytestmark = pytest.mark.slow

NEAR, FAR = Link.ADDRESSES
ADDRESS = f"tcp://{NEAR}:7420"
CUT_SECONDS = 3  # longer than a shipper's pause between batches, and too short for Ray to give up

# A program and its test tell each other how far they are through files in its folder.
SIGNALS = """
    import pathlib, time
    def tell(what):
        pathlib.Path(what).touch()
    def wait_for(what):
        while not pathlib.Path(what).exists():
            time.sleep(0.05)
"""
DDP = """
    torch.distributed.init_process_group("gloo")
    is_far = torch.distributed.get_rank() == 1
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(20):
        if is_far and step == 10:
            tell("ready")
            wait_for("cut")
        batch = (torch.ones(2, 4) - 2 * (is_far and step == 10)).sqrt()  # ORIGIN
        if is_far and step == 10:
            tell("born")
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
"""
ACTOR = """
    import ray
    @ray.remote(num_cpus=0, resources={"far": 1})
    class Sampler:
        def sample(self, step):
            if step == 10:
                tell("ready")
                wait_for("cut")
            batch = (torch.ones(2, 4) - 2 * (step == 10)).sqrt()  # ORIGIN
            if step == 10:
                tell("born")
            return batch.numpy()
    ray.init(address="near:6379")
    tracer.install()
    sampler, model = Sampler.remote(), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(20):
        batch = torch.tensor(ray.get(sampler.sample.remote(step)))
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
"""


class Host:
    """A machine, and the folder that things are run in, which the other machine lacks."""

    def __init__(self, machine, name):
        self._under, self.folder = machine.at(name), machine.disk / name
        self.disk, self.mounted = machine.disk, machine.mounted
        self.settings = {**RAY_OFFLINE, "GLOO_SOCKET_IFNAME": "cable"}
        self.started = []
        self.folder.mkdir()

    def start(self, log, *command, **settings):
        with (self.folder / log).open("w") as output:
            process = subprocess.Popen(
                [*self._under, *command],
                env=clean_environment(**self.settings | settings),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.started.append(process)
        return process

    def text_of(self, log):
        return (self.folder / log).read_text()

    def wait_for(self, signal):
        def has_come():
            logs = [log.read_text() for log in self.folder.glob("*.log")]
            assert all(process.poll() is None for process in self.started), logs
            return (self.folder / signal).exists()

        wait_until(has_come, 90)

    def nandbg(self, *arguments, run=answer):
        return run(self.folder, *arguments, under=self._under, **self.settings)


class Cluster:
    """A daemon that listens on the near host, and a key for it on each."""

    def __init__(self, link, near, far):
        self.link, self.near, self.far = link, near, far
        for key in ("near.key", "far.key"):
            assert near.nandbg("keys", "-o", key, run=nandbg).returncode == 0
        shutil.move(near.folder / "far.key", far.folder)
        near.nandbg("daemon", "start", "--listen", ADDRESS)
        near.settings |= {"NANDBG_ADDRESS": ADDRESS, "NANDBG_KEY": "near.key"}

    def cut_the_link_for_the_birth(self):
        self.far.wait_for("ready")
        wait_until(lambda: self.ops_of("far"))
        self.link.set("down")
        (self.far.folder / "cut").touch()
        self.far.wait_for("born")
        time.sleep(CUT_SECONDS)
        assert not self.ops_of("far", "has_nan")
        self.link.set("up")

    def ops_of(self, host, condition="true"):
        ops = f"FROM ops JOIN processes USING (process) WHERE host = '{host}' AND {condition}"
        return self.near.nandbg("query", f"SELECT count(*) AS n {ops}")[0]["n"]

    def start_ray(self, **far_settings):
        token = secrets.token_hex()
        for host in (self.near, self.far):
            host.settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0"]
        start.append(f"--object-store-memory={100 * 2**20}")
        head = ["--head", "--include-dashboard=false", f"--temp-dir={self.near.mounted}/ray"]
        self.near.start("ray.log", *start, *head, f"--node-ip-address={NEAR}", PYTHONUNBUFFERED="1")
        wait_until(lambda: "runtime started" in self.near.text_of("ray.log"))
        node = ["--address=near:6379", f"--node-ip-address={FAR}", '--resources={"far": 1}']
        self.far.start("ray.log", *start, *node, PYTHONUNBUFFERED="1", **far_settings)
        wait_until(lambda: "runtime started" in self.far.text_of("ray.log"))


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(contextlib.closing(Link()))
        mounted = stack.enter_context(tempfile.TemporaryDirectory())  # short, for Ray's sockets
        hosts = []
        stack.callback(lambda: [process.wait() for host in hosts for process in host.started])
        for number, name in enumerate(Link.NAMES):
            machine = Machine(link, number, tmp_path / name, mounted)
            hosts.append(Host(stack.enter_context(contextlib.closing(machine)), f"{name}-work"))
        yield Cluster(link, *hosts)


def write_program(host, body):
    """Returns the line of its origin."""
    source = program(SIGNALS + body)
    (host.folder / "train.py").write_text(source)
    return next(n for n, line in enumerate(source.splitlines(), 1) if MARK in line)


def test_torchrun_names_the_far_rank_s_line_although_the_link_was_cut(cluster):
    near, far = cluster.near, cluster.far
    far.settings |= {"NANDBG_ADDRESS": ADDRESS, "NANDBG_KEY": "far.key"}
    torchrun = [NANDBG, "run", "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=near"]
    for rank, host in enumerate((near, far)):
        line = write_program(host, DDP)
        host.start("job.log", *torchrun, f"--node-rank={rank}", "train.py", NANDBG_JOB="job-1")
    cluster.cut_the_link_for_the_birth()
    for host in (near, far):
        assert host.started[0].wait(60) == 0, host.text_of("job.log")

    [run] = far.nandbg("runs")
    assert (run["state"], run["steps"], run["lost_records"]) == ("finished", 20, 0)
    why = near.nandbg("why")
    origin = {"host": "far", "rank": 1, "op": "sqrt", "line": line, "step": 10}
    assert {name: why["origin"][name] for name in origin} == origin
    assert why["unwatched"] == []
    steps = "SELECT rank, count(*) AS steps FROM steps GROUP BY rank ORDER BY rank"
    assert near.nandbg("query", steps) == [{"rank": 0, "steps": 20}, {"rank": 1, "steps": 20}]
    assert not [*far.disk.rglob("*.ring"), *far.disk.rglob("*.duckdb")]
    assert "on far: copy it there" in near.nandbg("replay", run=nandbg).stderr


def test_ray_names_the_far_actor_s_line_although_the_link_was_cut(cluster):
    near, far = cluster.near, cluster.far
    cluster.start_ray(NANDBG_KEY="far.key", NANDBG_DIR="scratch")
    line = write_program(near, ACTOR)
    driver = near.start("job.log", sys.executable, "train.py")
    cluster.cut_the_link_for_the_birth()
    assert driver.wait(60) == 0, near.text_of("job.log")

    # Ray kills the actor with its last records unsent, and no command is run on its machine.
    wait_until(lambda: near.nandbg("runs")[0]["state"] == "finished", 30)
    assert cluster.ops_of("far", "op = 'sqrt'") == 20
    why = near.nandbg("why")
    origin = {"host": "far", "role": "ray worker", "op": "sqrt", "line": line}
    assert {name: why["origin"][name] for name in origin} == origin
    assert (why["harm"]["host"], why["harm"]["step"]) == ("near", 10)
    assert why["origin"]["source"].endswith(MARK)  # although the script is only on the near disk
    assert why["unwatched"] == ["any Ray actors that were started before install()"]
    assert (far.folder / "scratch").exists()
    assert not [*far.disk.rglob("*.ring"), *far.disk.glob(near.folder.name)]


def test_a_ray_node_without_a_key_says_so_and_the_answer_names_what_is_missing(cluster):
    near, far = cluster.near, cluster.far
    cluster.start_ray()
    write_program(near, ACTOR)
    driver = near.start("job.log", sys.executable, "train.py")
    far.wait_for("ready")
    wait_until(lambda: "cannot read the key" in near.text_of("job.log"))
    (far.folder / "cut").touch()
    assert driver.wait(60) == 0, near.text_of("job.log")
    why = near.nandbg("why")
    assert (why["origin"]["host"], why["origin"]["phase"]) == ("near", "input")
    assert "any Ray workers on other machines, none of which joined this run" in why["unwatched"]
