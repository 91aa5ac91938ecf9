"""One answer across the ranks that torchrun starts."""

import json
import subprocess
import sys

import pytest
from programs import NANDBG, answer, clean_environment, program

pytestmark = pytest.mark.slow

RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


def torchrun(folder, body, command=(NANDBG, "run")):
    (folder / "train.py").write_text(program("") + RANKS + program(body))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo")
    done = subprocess.run(
        [*command, *launcher],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_ranks_that_each_call_install_are_one_run_and_the_sender_is_named(folder):
    torchrun(
        folder,
        """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracer.install()
    shares = [torch.empty(1, 4) for _ in range(2)]
    dist.all_gather(shares, (torch.ones(1, 4) - 2 * rank).sqrt())
    if rank == 0:
        model(torch.cat(shares)).mean().backward()
        optimizer.step()
    dist.destroy_process_group()
    """,
        command=[sys.executable],
    )
    why = answer(folder, "why")
    assert (why["origin"]["op"], why["origin"]["rank"], why["harm"]["rank"]) == ("sqrt", 1, 0)
    assert len(answer(folder, "runs")) == 1


def test_a_sample_and_a_fix_are_tried_before_the_ranks_sum_their_gradients(folder):
    body = """
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        batch = torch.rand(8, 4) + 1
        batch[3, 0] = -1 if (rank, step) == (1, 3) else 1
        optimizer.zero_grad()
        model(batch.sqrt()).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    dist.destroy_process_group()
    """
    torchrun(folder, body)
    why = answer(folder, "why")
    assert why["origin"]["rank"] == 1
    assert {one["change"]: one["outcome"] for one in why["replays"]} == {
        None: "fails",
        "without row 3 of the batch": "finite",
        "the input of sqrt clamped to at least 1e-8": "finite",
    }
    assert answer(folder, "replay", "--without-sample", 3)["outcome"] == "finite"


def test_fsdp2_and_dtensor_run_unchanged_and_are_diagnosed(folder):
    body = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    import json
    mesh = init_device_mesh("cpu", (2,))
    def train(fault):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            batch = (torch.rand(4, 4) + rank - 9 * (fault and rank == 1 and step == 2)).sqrt()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        spread = distribute_tensor(torch.rand(4, 4), mesh, [Shard(0)])
        return [t.full_tensor().tolist() for t in (*model.parameters(), spread @ spread.T)]
    runs = []
    for probe in ("python", "native"):
        tracer.install(probe=probe)
        runs.append(train(False))
    train(True)
    tracer.uninstall()
    if rank == 0:
        print(json.dumps([run == train(False) for run in runs]))
    else:
        train(False), train(False)
    dist.destroy_process_group()
    """
    done = torchrun(folder, body)
    assert json.loads(done.stdout) == [True, True]
    assert "tracing is off" not in done.stderr
    origin = answer(folder, "why")["origin"]
    assert (origin["op"], origin["rank"], origin["role"]) == ("sqrt", 1, "rank")
