"""The questions that follow `why`, on real runs."""

import math

import pytest
from programs import program

import nandbg

pytestmark = pytest.mark.slow


@pytest.fixture
def opened(python, tmp_path):
    return lambda body: nandbg.open(python.run(tmp_path, program(body)).path)


def column(result, name):
    return [row[name] for row in result]


def test_operands_and_batch_rows(opened):
    run = opened("""
    top, bottom = torch.full((6, 2), 3.0, requires_grad=True), torch.ones(6, 2)
    bottom[[1, 4], 1] = 0
    (top / bottom).sum().backward()
    """)
    answer = run.query("operands")
    assert answer.rows == [[[1, 1], 3, 0, math.inf], [[4, 1], 3, 0, math.inf]]
    assert "rows 1, 4 of 6" in repr(answer)
    with pytest.raises(nandbg.Error, match="no elements of op 1 were kept"):
        run.query("operands of 1")


def test_the_line_behind_a_backward_node(broken, line):
    assert column(broken.query("source"), "line") == [line("sqrt")]
    assert column(broken.query("source of AddmmBackward0"), "line") == [
        line("= actor("),
        line("= critic("),
    ]
    with pytest.raises(nandbg.Error, match="closest of the run's nodes is SqrtBackward0"):
        broken.query("source of SqrtBakward")


def test_the_zero_came_from_softmax(broken, line):
    first = broken.query("Where did that zero come from?")[0]
    assert (first["op"], first["line"], first["min"]) == ("_softmax", line("softmax"), 0)
    assert {"sqrt", "_softmax", "addmm"} <= set(column(broken.query("lineage"), "op"))


def test_history_says_when_a_value_left_its_range(opened):
    run = opened("""
    for step in range(100):
        tracer.step(step)
        tracer.watch("level", 1.0 if step < 60 else 50.0 if step != 90 else math.inf)
        tracer.watch("spike", 500.0 if step == 70 else 1.0)
    """)
    assert "left its range at step 60" in repr(run.query("history of level"))
    assert "It spiked to 500 by step 70" in repr(run.query("history of spike"))
    title, marks, *_ = drawn = repr(run.query("plot level")).splitlines()
    assert ("log scale" in title, marks.count("x"), marks.split()[0]) == (True, 1, "NaN/Inf")
    assert any("first at step 90" in one for one in drawn)
    assert column(run.query("plot level between steps 59 and 60"), "max") == [1, 50]


def test_diff_shows_what_changed_and_not_what_passed_it_on(broken, line):
    changes = {(row["op"], row["line"]): row["after"] for row in broken.query("diff")}
    assert changes["_softmax", line("softmax")] == "0"
    assert changes["div", line("sqrt")] == "Inf"
    assert not any(op == "mm" and after == "NaN" for (op, _), after in changes.items())
    assert len(broken.query("diff step 7 and 7")) == 0
    with pytest.raises(nandbg.Error, match="there is no step 9999"):
        broken.query("diff step 1 and 9,999")


def test_diff_skips_another_optimizers_step(opened):
    run = opened("""
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    first, second = (torch.optim.SGD([weight], 0.1) for weight in weights)
    for count in (2, 0):
        weights[0][:count].exp().mean().backward()
        first.step()
        weights[1].sum().backward()
        second.step()
    """)
    answer = run.query("diff")
    assert "From step 0 to step 2" in repr(answer)
    assert (answer[0]["change"], answer[0]["before"], answer[0]["after"]) == ("shape", "[2]", "[0]")


def test_diff_matches_code_that_was_called_from_another_line(opened):
    run = opened("""
    def step(number, size):
        tracer.step(number)
        torch.full((2,), size).exp()
    step(0, 1.0)
    step(1, 20.0)
    """)
    assert column(run.query("diff step 0 and 1"), "op") == ["full", "exp"]


def test_diff_shows_the_outlier_that_began_it(opened):
    run = opened("""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    optimizer = torch.optim.Adam(model.parameters())
    for scale in (1, 1, 1e12):
        optimizer.zero_grad()
        model(torch.tensor([scale, 1.0, 1.0, 1.0])).pow(4).sum().backward()
        optimizer.step()
    """)
    assert "lift_fresh" in repr(run.query("diff"))


def test_the_loss_term_that_carried_it(broken, opened):
    terms = broken.query("loss terms")
    assert (len(terms), [row["term"] for row in terms if row["carries"]]) == (3, ["0.01 * bonus"])
    run = opened("""
    weight = torch.zeros(2, requires_grad=True)
    parts = [weight.sum(), weight.log().sum(), weight.exp().sum()]
    (sum(parts) / 3).backward()
    """)
    assert column(run.query("loss terms"), "carries") == [False, True, False]


def test_clipping_spread_it_from_the_actor_to_the_critic(broken):
    rows = broken.query("clipping")
    assert {row["name"].split(".")[0] for row in rows if row["grad_nan_count"]} == {"actor"}
    assert all(column(rows, "clipped_nan_count"))
    assert len(broken.query("which gradients are NaN before clipping?")) == 6
    assert "6 of 10 gradients had NaN or Inf before clipping, and 10 after" in repr(rows)


def test_damage_is_in_order(broken, fixed):
    hits = broken.query("damage")
    assert hits[0]["parameter"].startswith("actor.4.")
    assert list(dict.fromkeys(what.split(",")[0] for what in column(hits, "what"))) == [
        "gradients",
        "optimizer state exp_avg",
        "optimizer state exp_avg_sq",
        "weights",
    ]
    assert fixed.query("damage").notices == ["no gradient, weight or optimizer state was hit"]


def test_the_last_safe_checkpoint(broken, fixed):
    [safe] = broken.query("last healthy step")
    first_bad = broken.sql("SELECT min(step) FROM gradients WHERE weight_nan_count > 0").rows
    assert [[safe["step"] + 1]] == first_bad
    assert safe["drift_since"] < safe["step"]
    assert fixed.query("last healthy step")[0]["step"] == 399


def test_layers_that_vanish_and_explode(opened):
    run = opened("""
    model = nn.ModuleDict({name: nn.Linear(2, 1) for name in ("calm", "up", "down")})
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for step in range(40):
        optimizer.zero_grad()
        for layer, rate in zip(model.values(), (1, 1.2, 0.7)):
            (layer(torch.ones(2)) * rate**step).sum().backward()
        optimizer.step()
    """)
    verdicts = {row["layer"]: row["verdict"] for row in run.query("layers")}
    assert verdicts == {"calm": None, "up": "explodes", "down": "vanishes"}
    assert run.query("plot gradient norm of calm")[0]["max"] == pytest.approx(3**0.5)


def test_the_fix_has_more_room(broken, fixed, line):
    assert broken.query("headroom")[0].items() >= {"line": line("sqrt"), "decades": 0}.items()
    worst = fixed.query("compare")[0]
    assert (worst["line"], worst["old_decades"]) == (line("sqrt"), 0)
    assert worst["new_decades"] > 30


def test_a_healthy_run_says_what_to_ask_instead(fixed):
    for sentence in ("operands", "zero", "diff", "plot"):
        with pytest.raises(nandbg.Error, match=f"`{sentence} (of|step)"):
            fixed.query(sentence)
    assert not any(column(fixed.query("loss terms"), "carries"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_is_being_loaded_has_no_batch(opened, workers):
    run = opened(f"""
    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 2
        def __getitem__(self, index):
            return torch.zeros(3, 2) / (1 - index)
    model = nn.Linear(2, 1)
    for images in torch.utils.data.DataLoader(Images(), 2, num_workers={workers}):
        model(images).sum().backward()
    """)
    assert "in shape [3, 2]" in repr(run.query("operands"))
    assert "batch" not in repr(run.query("operands"))
    assert not any(column(run.query("path"), "library_file"))  # such as multiprocessing's
