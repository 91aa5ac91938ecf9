"""Acting on a run that is ruined without a NaN, and asking about it."""

import pytest
from programs import nandbg as command
from programs import program

import nandbg
from nandbg._reading.runs import OpenRun
from nandbg._render.html.page import report

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]

SPIKE = """
    {before}
    x = torch.randn(160 * 8, 4)
    y = x.sum(1, keepdim=True) + 0.05 * torch.randn(len(x), 1)
    y[80 * 8 + 3] = {value}
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step, (inputs, targets) in enumerate(zip(x.split(8), y.split(8))):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 60 else 0.04
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    print(model[0].weight.sum().item(), torch.rand(()).item())
"""


def spike(before="", value=1e6):
    return SPIKE.format(before=before, value=value)


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubles")
    sound, ruined = (python.run(folder / str(v), program(spike(value=v))) for v in (0, 1e6))
    return [nandbg.open(one.path, dir=one.store.folder) for one in (sound, ruined)]


def test_the_headline_leads_with_the_trouble(runs):
    why = runs[1].why()
    assert [(one["code"], one["step"]) for one in why.warnings] == [
        ("loss-spike", 80),
        ("state-poisoned", 80),
    ]
    assert str(why).startswith("healthy: but in trouble. At step 80, the loss leapt")
    assert [(one["index"], one["proved"]) for one in why.warnings[0]["samples"]] == [(643, True)]
    assert runs[0].why().warnings == []


def test_its_step_is_saved_and_replays_without_the_sample(runs):
    capture = runs[1].capture()
    assert (capture.step, capture.replay().outcome) == (80, "fails")
    assert capture.replay(without_sample=643).outcome == "finite"
    assert capture.replay(without_sample=644).outcome == "fails"
    assert runs[1].query("replay without sample 643")[0]["outcome"] == "finite"


def test_a_line_of_that_step_has_its_values(runs):
    [loss] = runs[1].query("ops named mean in forward at step 80")
    line = f"train.py:{loss['line']}"
    assert runs[1].capture().values(line).item() == pytest.approx(loss["max"])
    assert runs[1].query(f"values of {line}")[0]["value"] == pytest.approx(loss["max"])


def test_why_at_a_step(runs):
    assert "Sample 643" in str(runs[1].query("why at step 80"))
    assert "nothing was unusual at step 70" in str(runs[1].query("why at step 70"))
    assert "cannot be judged" in str(runs[1].query("why at step 0"))
    with pytest.raises(nandbg.Error, match="step"):
        runs[1].query("why at step 900")


def test_the_cause_and_the_sample_have_sentences_and_tables(runs):
    sound, ruined = runs
    assert ruined.query("cause")[0]["kind"] == "sample"
    assert ruined.query("which sample")[0]["index"] == 643
    joined = "SELECT kind, index FROM cause JOIN samples USING (finding) WHERE finding = ?"
    assert ruined.sql(joined, ["loss-spike"]).rows == [["sample", 643]]
    assert ruined.query("SELECT min(position) FROM chain -- a comment").rows == [[0]]
    assert sound.sql("FROM cause").rows == []
    assert "no one sample is to blame" in str(sound.query("which sample"))


def test_hyperparameters_are_stored_as_they_change(runs):
    stored = runs[0].sql(
        "SELECT step, learning_rate, momentum, eps FROM hyperparameters ORDER BY 1"
    )
    assert stored.rows == [[0, 0.05, 0.9, 1e-8], [60, 0.04, 0.9, 1e-8]]


def test_compare_says_where_two_runs_part(runs):
    sound, ruined = runs
    assert "first part at step 80, in forward: sub" in str(
        ruined.query(f"compare with '{sound.path}'")
    )
    assert "agree in all 160 steps" in str(sound.query(f"compare with '{sound.path}'"))


def test_compare_is_not_misled_by_an_op_that_only_one_run_has(runs, python, tmp_path):
    edited = spike().replace("optimizer.zero_grad()", "optimizer.zero_grad(); inputs - 7")
    with_one_more = nandbg.open(python.run(tmp_path, program(edited)).path)
    answer = str(with_one_more.query(f"compare with '{runs[0].path}'"))
    assert "first part at step 80, in forward: sub" in answer


def test_compare_names_the_module(python, tmp_path):
    source = spike(value=0).replace("nn.Linear(4, 1))", "nn.LeakyReLU(1.0), nn.Linear(4, 1))")
    change = "model[1].negative_slope = 1 if step < 30 else 0.5; optimizer.zero"
    old = python.run(tmp_path / "old", program(source))
    new = python.run(tmp_path / "new", program(source.replace("optimizer.zero", change)))
    [row, *_] = nandbg.open(new.path).query(f"compare with '{old.path}'")
    assert (row["parted_step"], row["parted_module"]) == (30, "model.1")


def test_the_plot_and_the_report_mark_the_onset(runs):
    assert "^ loss-spike and state-poisoned, from step 80" in str(runs[1].query("plot loss"))
    with OpenRun(runs[1]._context.path) as run:
        page = report(run)
    assert "loss-spike and state-poisoned, step 80" in page
    assert "Sample 643" in page
    assert "index 643, row 3, proved true" in page


def test_on_warning_is_called_and_on_harm_is_not(train):
    before = (
        "tracer.install(on_harm='raise', on_warning=lambda why: print(why.warnings[0]['step']))"
    )
    traced, plain = train(spike(before)), train(spike(), traced=False)
    assert traced.stdout == "80\n80\n" + plain.stdout


def test_a_leap_that_passes_leaves_no_warning_and_no_file(train):
    clipped = "nn.utils.clip_grad_norm_(model.parameters(), 0.1); optimizer.step()"
    result = train(spike().replace("optimizer.step()", clipped).replace("Adam", "SGD"))
    result.assert_healthy()
    assert result.sql("SELECT max(loss) > 1e9 FROM steps") == [[True]]
    assert list(result.path.parent.glob(f"{result.path.stem}*.step")) == []


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ("optimizer.param_groups[0]['lr'] = 0.0", "updates-stalled", "learning rate of 0"),
        ("x[0, 0] = 1e15", "state-poisoned", "running_var"),
    ],
)
def test_a_quiet_trouble(train, change, code, words):
    result = train(f"""
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.01), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(220):
            x = torch.randn(16, 4)
            y = x[:, :1].sin()
            if step == 100:
                {change}
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """)
    [warning] = result.why.warnings
    assert (warning["code"], words in warning["message"]) == (code, True), str(result.why)
    assert 100 <= warning["step"] <= 116


def test_why_a_parameter_is_large(train):
    result = train("""
        model = nn.ParameterDict({"log_std": torch.ones(2), "mean": torch.ones(2)})
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(150):
            fit = (model["mean"] - 1.1).square().sum()
            entropy = model["log_std"].sum()
            optimizer.zero_grad()
            (fit - 0.1 * entropy).backward()
            optimizer.step()
    """)
    run = nandbg.open(result.path)
    assert "`0.1 * entropy`" in " ".join(str(run.query("why is log_std large")).split())
    assert "has not made model.mean large" in str(run.query("why is model.mean large"))
    with pytest.raises(nandbg.Error, match="Did you mean `log_std`"):
        run.query("why is logstd large")


@pytest.mark.long
@pytest.mark.parametrize(("flag", "status"), [("--fail-on-warning", 4), ("--fail-on-harm", 0)])
def test_only_its_own_flag_fails_on_it(folder, flag, status):
    (folder / "train.py").write_text(program(spike()))
    assert command(folder, "run", flag, "train.py").returncode == status
