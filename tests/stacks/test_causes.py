"""The labelled scripts in tests/cases/causes that need a framework or the compiler."""

import pytest
from labelled import ON_A_STACK, check_case
from programs import exhaustive, program

import nandbg

pytestmark = pytest.mark.slow

DEFAULTS = {
    "ppo": "PPO('MlpPolicy', 'CartPole-v1', n_steps=512, seed={seed}).learn(4096)",
    "sac": "SAC('MlpPolicy', 'Pendulum-v1', seed={seed}).learn(500)",
    "dqn": "DQN('MlpPolicy', 'CartPole-v1', target_update_interval=500, seed={seed}).learn(5000)",
    "lightning": """
import lightning
class Fit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    def training_step(self, batch): return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 1e-2)
torch.manual_seed({seed})
x = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(x, x[:, :4].argmax(1))
trainer = lightning.Trainer(max_epochs=25, logger=False, enable_checkpointing=False)
trainer.fit(Fit(), torch.utils.data.DataLoader(data, 32, shuffle=True))""",
    "hf": """
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
torch.manual_seed({seed})
sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
rows = [(torch.arange(8) * (1 + i % 3) + i) % 32 for i in range(640)]
data = [dict(input_ids=row, labels=row) for row in rows]
settings = TrainingArguments("out", save_strategy="no", use_cpu=True, seed={seed})
Trainer(model, settings, train_dataset=data).train()""",
}


@pytest.mark.parametrize("name", ON_A_STACK)
def test_case(name, python, tmp_path):
    check_case(name, python, tmp_path)


@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 4))])
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_frameworks_ordinary_run_is_silent(name, seed, python, tmp_path):
    imports = "" if name in ("lightning", "hf") else "from stable_baselines3 import DQN, PPO, SAC\n"
    result = python.run(tmp_path, program(imports + DEFAULTS[name].format(seed=seed)))
    assert result.status == 0, result.stderr
    result.assert_healthy()
    assert result.sql("SELECT steps FROM run")[0][0] >= 240


def test_each_of_sacs_optimizers_has_its_own_steps_and_curve(python, tmp_path):
    settings = "learning_starts=20, batch_size=8, policy_kwargs={'net_arch': [8]}"
    body = (
        f"from stable_baselines3 import SAC; SAC('MlpPolicy', 'Pendulum-v1', {settings}).learn(40)"
    )
    result = python.run(tmp_path, program(body))
    steps = "SELECT optimizer_name, max(optimizer_step) FROM steps GROUP BY 1 ORDER BY 1"
    names, last = zip(*result.sql(steps), strict=True)
    assert last == (19, 19, 19)
    assert [name.rpartition(".")[2] for name in names] == ["ent_coef_optimizer", "actor", "critic"]
    run = nandbg.open(result.path)
    assert str(run.query("plot loss")).count(" scale)") == 3
    assert len(run.query("plot loss of critic")) == 20
