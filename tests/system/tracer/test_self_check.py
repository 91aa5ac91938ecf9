"""A torch from the future: the installed one under a higher version, with some names changed."""

import json
from pathlib import Path

import pytest
import torch
from programs import answer, exhaustive, nandbg, program

from nandbg.tracer._probes.native import build

pytestmark = [pytest.mark.slow, pytest.mark.long]

TORCH = Path(torch.__file__).parent
TRAIN = program("""
    weight = nn.Parameter(torch.rand(2))
    optimizer = torch.optim.SGD([weight], 0.1)
    samples = torch.utils.data.TensorDataset(torch.arange(8.0).view(8, 1))
    for [batch] in torch.utils.data.DataLoader(samples, 4):
        (weight.exp() * (batch - 6).abs()).log().sum().backward()
        optimizer.step()
    print(torch.rand(1).item())
""")
LINE = 7


class Future:
    """Links to torch's files, of which any can be replaced by a changed copy."""

    def __init__(self, folder):
        self.folder, self._root = folder, folder / "site" / "torch"
        self._root.parent.mkdir()
        for package in TORCH.parent.glob("torch*"):  # a library may be found by a relative path
            (self._root.parent / package.name).symlink_to(package)
        self.change("version.py", f"__version__ = '{torch.__version__}'", "__version__ = '2.99.0'")
        (folder / "train.py").write_text(TRAIN)
        compiler = folder / "compiler"  # it gives the probe that is built already
        compiler.write_text(f'#!/bin/sh\nfor to; do :; done\ncp "{build.built(True)}" "$to"\n')
        compiler.chmod(0o700)
        self.environment = {
            "PYTHONPATH": str(self._root.parent),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "CXX": str(compiler),
        }

    def change(self, file, old, new):
        for parent in reversed(Path(file).parents):
            if (linked := self._root / parent).is_symlink():
                linked.unlink()
                linked.mkdir()
                for one in (TORCH / parent).iterdir():
                    if one.name != "__pycache__":
                        (linked / one.name).symlink_to(one)
        text = (self._root / file).read_text()
        assert old in text
        (self._root / file).unlink()
        (self._root / file).write_text(text.replace(old, new))

    def train(self, *options):
        """Returns the tracer's notices, other than those of a build and of the harm."""
        done = nandbg(self.folder, "run", *options, "train.py", **self.environment)
        assert done.returncode == 0, done.stderr
        torch.manual_seed(0)
        torch.rand(2), torch.empty((), dtype=torch.int64).random_()  # the weight, and the loader
        assert float(done.stdout) == torch.rand(1).item()
        notices = [line for line in done.stderr.splitlines() if line.startswith("nandbg: ")]
        return [line for line in notices if not line.startswith(("nandbg: harm", "nandbg: build"))]

    def why(self):
        return answer(self.folder, "why")

    def doctor(self):
        done = nandbg(self.folder, "doctor", "--format", "json", **self.environment)
        return {row["check"]: (row["status"], row["detail"]) for row in json.loads(done.stdout)}

    def results(self):
        return {one: one.stat().st_mtime for one in self.folder.glob("cache/nandbg/self-check-*")}


@pytest.fixture
def future(folder):
    return Future(folder)


@pytest.mark.parametrize("probe", ["native", exhaustive("python")])
def test_where_nothing_has_moved_it_says_nothing_and_checks_once(future, probe):
    assert future.train("--probe", probe) == []
    assert len(results := future.results()) == 1
    assert future.train("--probe", probe) == []
    assert future.results() == results
    why = future.why()
    assert (why["origin"]["line"], why["samples"][0]["index"], why["unwatched"]) == (LINE, 6, [])


def test_each_part_that_has_lost_a_name_is_named_in_one_notice_and_by_the_doctor(future):
    future.change("utils/checkpoint.py", "recompute_fn", "run_again")
    future.change("_dynamo/eval_frame.py", "compile_wrapper", "compiled_call")
    for file in ("utils/data/_utils/fetch.py", "utils/data/dataloader.py"):
        future.change(file, "_MapDatasetFetcher", "_IndexFetcher")
    [notice] = future.train()
    status, detail = future.doctor()["features"]
    assert (status, notice.endswith(detail)) == ("warning", True)
    assert (
        "a phase or a line may be wrong (recompute_fn in utils/checkpoint.py has moved)" in detail
    )
    assert "torch.compile is not followed (compile_wrapper in " in detail
    assert "samples are not named (" in detail
    assert "replay" not in detail
    why = future.why()
    assert (why["origin"]["line"], why["replays"][0]["outcome"]) == (LINE, "fails")
    assert "recompute_fn" in why["unwatched"][0]


def test_a_hook_that_torch_no_longer_calls_switches_tracing_off(future):
    call = "    _engine_run_backward(\n"
    future.change("autograd/__init__.py", call, f"    graph.{call.lstrip()}")
    notice = future.train()[0]
    assert "tracing is off: the python probe failed its self-check on torch 2.99.0" in notice
    assert future.why()["verdict"] != "healthy"


def test_a_probe_that_crashes_gives_way_to_the_other(future):
    anchor = "class ModuleList("
    crash = (
        "def _crash(self, batch, forward=Sequential.forward):\n"
        "    import os\n"
        "    return os.abort() if os.getenv('NANDBG_PROBE') == 'native' else forward(self, batch)\n"
        "Sequential.forward = _crash\n"
    )
    future.change("nn/modules/container.py", anchor, crash + anchor)
    [notice] = future.train()
    assert "using the slower Python probe" in notice
    assert "its check ended with status -6" in notice
    assert future.why()["origin"]["line"] == LINE


def test_without_a_name_that_everything_needs_the_program_runs_untraced(future):
    future.change("optim/optimizer.py", "_global_optimizer_pre_hooks", "_hooks_before_a_step")
    (future.folder / "train.py").write_text(TRAIN.replace("\n", "; tracer.install()\n", 1))
    assert "tracing is off: cannot import name '_global_optimizer_pre_hooks'" in future.train()[0]
    status, detail = future.doctor()["probe"]
    assert (status, "_global_optimizer_pre_hooks" in detail) == ("error", True)
