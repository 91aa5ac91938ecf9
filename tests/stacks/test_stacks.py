"""The program for each stack, under `nandbg run` and with the real library.

Each takes many seconds to start. `make test-all` also runs those marked `exhaustive`.
"""

import tomllib
from pathlib import Path

import pytest
from namespaces import RAY_OFFLINE, loopback_only
from programs import MARK, ROOT, answer, exhaustive, nandbg

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
EXPECTED = tomllib.loads((PROGRAMS / "expected.toml").read_text())
AUDIT = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r}); import audit\n"
FIELDS = ("phase", "step", "op", "node", "kind", "rank")
REPAIRS = {
    "rllib_ppo": ("mean().sqrt()", "mean().add(1e-8).sqrt()"),
    "sb3_ppo_bad_reward": ("BAD if self.clock == 210 else reward", "reward"),
    "lightning_worker_nan": ("row.std()", "(row.std() + 1e-6)"),
    "hf_trainer_empty_mask": ("is_answer.sum()", "is_answer.sum().clamp(min=1)"),
    "ddp_rank1_bad_batch": ("prices.log()", "prices.log1p()"),
    "compiled_model": ("keepdim=True)", "keepdim=True).clamp(min=1e-6)"),
}


class Stack:
    """Runs one stack's program, with its fault or repaired, and holds the diagnosis."""

    def __init__(self, folder, command, repaired=False, **environment):
        name, *arguments = command.split()
        self.folder, self.name = folder, name
        self.source = (PROGRAMS / f"{name}.py").read_text()
        source = self.source.replace(*REPAIRS[name]) if repaired else self.source
        assert (source != self.source) == repaired
        source = AUDIT + source if repaired else source
        (folder / "train.py").write_text(source.replace(MARK, ""))
        under = loopback_only() if name.startswith("rllib") else ()
        self.done = nandbg(
            folder, "run", "train.py", *arguments, under=under, **RAY_OFFLINE, **environment
        )
        assert "tracing is off" not in self.done.stderr, self.done.stderr
        self.why = answer(folder, "why")
        self.origin = self.why["origin"]

    def line(self, text=MARK):
        return next(n for n, line in enumerate(self.source.splitlines(), 1) if text in line)

    def assert_expected(self, origin=None):
        expected = {name: value for name, value in EXPECTED[self.name].items() if name in FIELDS}
        expected |= {"file": str(self.folder / "train.py"), "line": self.line()}
        assert {name: (origin or self.origin)[name] for name in expected} == expected
        if not origin:
            assert self.why["replays"][:1] == [{"change": None, "outcome": "fails"}], self.why[
                "tested"
            ]

    def column(self, query):
        return [next(iter(row.values())) for row in answer(self.folder, "query", query)]


@pytest.mark.parametrize(
    ("where", "role"), [("remote", "learner"), exhaustive("local", "main"), ("tune", "trial")]
)
def test_rllib(folder, where, role):
    run = Stack(folder, f"rllib_ppo {where}")
    run.assert_expected()
    assert (run.origin["role"], run.why["harm"]["role"]) == (role, role)
    assert run.origin["counters"]["timesteps"] == 192
    assert run.why["trend"]["kind"] == "sudden"
    assert (run.origin["trial"] is not None) == (where == "tune")
    assert "nandbg: harmed" in run.done.stderr


@pytest.mark.parametrize("where", ["local", exhaustive("remote"), exhaustive("tune")])
def test_rllib_zeroing_the_gradients_is_a_warning_with_the_origin(folder, where):
    run = Stack(folder, f"rllib_ppo {where} zero-nan-grads")
    assert (run.done.returncode, run.why["verdict"]) == (0, "healthy")
    [warning] = run.why["warnings"]
    assert warning["code"] == "gradients-scrubbed"
    run.assert_expected(warning["origin"])
    assert "[gradients-scrubbed]" in run.done.stderr


@pytest.mark.parametrize("bad", ["", exhaustive("inf"), exhaustive("-inf")])
def test_stable_baselines(folder, bad):
    run = Stack(folder, f"sb3_ppo_bad_reward {bad}")
    expected = {"line": run.line(), "phase": "input", "kind": "inf" if bad else "nan"}
    expected |= {"name": "reward", "episode": 1, "time_step": 10, "counters": {"timesteps": 209}}
    assert run.origin.items() >= expected.items()
    assert [hop["inferred"] for hop in run.why["path"]].count(True) == 1
    terms = answer(folder, "query", "loss terms")
    assert {Path(term["library_file"]).name for term in terms} == {"ppo.py"}
    for term, name in zip(terms, ("policy_loss", "entropy_loss", "value_loss"), strict=True):
        assert name in term["term"]
    assert run.column(f"history of ppo.py:{terms[-1]['library_line']}")


@pytest.mark.parametrize("method", ["fork", exhaustive("spawn")])
def test_lightning(folder, method):
    run = Stack(folder, f"lightning_worker_nan {method}")
    run.assert_expected()
    assert (run.origin["role"], run.why["harm"]["step"]) == ("loader", 5)
    assert run.why["harm"]["counters"] == {"global_step": 5, "epoch": 0}
    assert not any(hop["inferred"] for hop in run.why["path"])
    assert run.column("dismissed") == []


def test_hugging_face_trainer(folder):
    run = Stack(folder, "hf_trainer_empty_mask")
    run.assert_expected()
    assert run.column("SELECT global_step FROM steps ORDER BY step") == list(range(12))


LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes)).half()
for layer in (model.model.layers[1].mlp.up_proj, model.model.layers[1].mlp.down_proj):
    layer.weight.data *= 3000
model(torch.randint(64, (2, 8)))
"""


def test_the_module_of_a_hugging_face_model_that_is_near_its_limit(folder):
    (folder / "train.py").write_text(LLAMA)
    nandbg(folder, "run", "train.py")
    for sentence in ("headroom", "top 3 ops by max in forward where dtype = float16"):
        assert "model.layers.1.mlp.down_proj" in nandbg(folder, "query", sentence).stdout


@pytest.mark.parametrize(
    "setting",
    ["NANDBG_PROBE=native", exhaustive("NANDBG_PROBE=python"), "NANDBG_STATISTICS=deferred"],
)
def test_ddp(folder, setting):
    run = Stack(folder, "ddp_rank1_bad_batch", **dict([setting.split("=")]))
    run.assert_expected()
    assert run.done.stderr.count("nandbg: harmed") == 1
    assert "There was harm in rank 0 too." in run.why["notes"]


@pytest.mark.parametrize("arguments", ["inductor fullgraph", exhaustive("")])
def test_compiled_model_has_the_exact_line(folder, arguments):
    run = Stack(folder, f"compiled_model {arguments}")
    run.assert_expected()
    assert run.origin["region"] == f"Model.forward (train.py:{run.line('def forward')})"
    assert not any("NANDBG_COMPILED" in fix for fix in run.why["fixes"])


@pytest.mark.parametrize("arguments", [exhaustive("aot_eager"), exhaustive("eager fullgraph")])
def test_another_backend_is_located_to_the_region_and_the_call(folder, arguments):
    run = Stack(folder, f"compiled_model {arguments}")
    assert (run.origin["line"], run.origin["step"]) == (run.line("model(inputs)"), 5)
    assert run.origin["region"] == f"Model.forward (train.py:{run.line('def forward')})"
    assert any("NANDBG_COMPILED=eager" in fix for fix in run.why["fixes"])


def test_compiled_model_in_eager_mode_has_the_exact_line(folder):
    Stack(folder, "compiled_model inductor fullgraph", NANDBG_COMPILED="eager").assert_expected()


@pytest.mark.parametrize(
    "command",
    [
        "rllib_ppo remote",
        exhaustive("rllib_ppo local"),
        exhaustive("rllib_ppo tune"),
        *(name for name in REPAIRS if name != "rllib_ppo"),
    ],
)
def test_without_the_fault_it_is_healthy(folder, command):
    run = Stack(folder, command, repaired=True)
    assert (run.done.returncode, run.why["verdict"], run.why["warnings"]) == (0, "healthy", [])
    assert "nandbg:" not in run.done.stderr
    if command not in ("rllib_ppo remote", "rllib_ppo tune"):  # their learners import no script
        assert {"identical", "different"} & set(run.done.stdout.split()) == {"identical"}
