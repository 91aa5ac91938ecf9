"""Tune's trials, and a cluster that was running before the driver."""

import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import RAY_OFFLINE, loopback_only
from programs import answer, clean_environment, nandbg

pytestmark = pytest.mark.slow

DRIVER = """
import os, ray, tempfile, tracer
from ray import tune

def fit(divisor):
    import torch
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    (weight / torch.tensor(divisor)).sum().backward()
    optimizer.step()
    return os.environ.get("MINE")

class Trial(tune.Trainable):
    def step(self):
        ray.get(ray.remote(fit).options(num_cpus=0).remote(self.config["divisor"]))
        return {"done": True}
    def reset_config(self, config):
        return True

ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=100 * 2**20, log_to_driver=False)
tracer.install()  # the cluster knows nothing of it
task = ray.remote(fit).options(runtime_env={"env_vars": {"MINE": "kept"}})
assert ray.get(task.remote(1.0)) == "kept"
with tempfile.TemporaryDirectory() as folder:
    tune.Tuner(
        Trial, param_space={"divisor": tune.grid_search([1.0, 0.0])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=folder, verbose=0,
                                  checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)),
    ).fit()
ray.shutdown()
"""

ENVIRONMENTS = """
import gymnasium as gym, numpy as np, ray, torch, tracer

class Walk(gym.Env):
    def step(self, action):
        return torch.ones(2).numpy(), np.inf, False, False, {}

class Slide(gym.Env):
    def step(self, action):
        return torch.ones(2).numpy(), np.inf, False, False, {}

@ray.remote
class Runner:
    def step(self, action):
        return Walk().step(action)

tracer.install()
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=100 * 2**20)
ray.get([actor.step.remote(0) for actor in (Runner.remote(), ray.remote(Slide).remote())])
ray.shutdown()
"""


def drive(folder, source):
    Path(folder, "driver.py").write_text(source)
    done = subprocess.run(
        [*loopback_only(), sys.executable, "driver.py"],
        cwd=folder,
        env=clean_environment(**RAY_OFFLINE),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_bare_environment_is_watched_in_an_actor_and_as_one(folder):
    drive(folder, ENVIRONMENTS)
    births = "SELECT function, line FROM sites WHERE via LIKE '%.step' ORDER BY line"
    assert answer(folder, "query", births) == [
        {"function": "Walk.step", "line": 6},
        {"function": "Slide.step", "line": 10},
    ]


def test_trials_on_a_running_cluster_get_separate_verdicts(folder):
    done = drive(folder, DRIVER)
    assert "nandbg: harmed: in trial" in done.stderr  # although no worker's log reached it

    why = answer(folder, "why")
    healthy, harmed = why["trials"]
    assert (healthy["verdict"], harmed["verdict"]) == ("healthy", "harmed")
    assert (why["origin"]["trial"], why["origin"]["op"]) == (harmed["trial"], "div")
    assert "any Ray actors that were started before install()" in why["unwatched"]
    assert answer(folder, "why", "--trial", healthy["trial"])["verdict"] == "healthy"
    steps = "SELECT trial FROM steps ORDER BY trial NULLS FIRST"
    assert [row["trial"] for row in answer(folder, "query", steps)] == [
        None,
        healthy["trial"],
        harmed["trial"],
    ]
    assert answer(folder, "query", "--trial", "00001", steps) == [{"trial": harmed["trial"]}]
    assert healthy["trial"] in nandbg(folder, "why", "--trial", "nonesuch").stderr
