"""Questions about a run whose training all happens in an installed package."""

import math
from dataclasses import replace

import pytest
from programs import program

import nandbg
from nandbg._reading.runs import OpenRun
from nandbg._render.html.page import report
from nandbg.repl._shell import Shell

pytestmark = pytest.mark.slow

LIBRARY = """\
import torch
from torch import nn

class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def learn(self, steps):
        optimizer = torch.optim.SGD(self.parameters(), 0)
        for step in range(steps):
            fit = self(torch.ones(2, 4)).mean()
            spread = (self.layers[0].bias * 0 + 30 * step).exp()
            loss = 0.5 * fit + 0.1 * spread.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

def penalty(weight):
    return weight.square().sum()

def attend(scores):
    masked = scores.masked_fill(torch.tensor([True, False]), -torch.inf)
    return masked.softmax(0)
"""
IMPORT = "import sys; sys.path.insert(0, 'site-packages'); import agents\n"


def line(text):
    return next(n for n, one in enumerate(LIBRARY.splitlines(), 1) if text in one)


def at(text):
    return f"agents.py:{line(text)}"


def run_with_the_library(python, folder, body):
    (folder / "site-packages").mkdir()
    (folder / "site-packages" / "agents.py").write_text(LIBRARY)
    return python.run(folder, IMPORT + program(body))


@pytest.fixture(scope="module")
def result(python, tmp_path_factory):
    body = """
    agent = agents.Agent()
    agent.layers[1].weight.data *= 1e30
    agent.learn(4)  # ORIGIN
    """
    return run_with_the_library(python, tmp_path_factory.mktemp("library"), body)


@pytest.fixture
def run(result):
    return nandbg.open(result.path, dir=result.store.folder)


@pytest.fixture
def shown(result, capsys):
    """What the prompt prints for a sentence."""

    def shown(sentence):
        Shell(result.store, str(result.path), "table").execute(sentence)
        return capsys.readouterr().out

    return shown


def test_the_line_that_why_prints_can_be_asked_about(result, run):
    place = at("spread =")
    assert place in str(result.why)
    ops = run.query(f"ops at {place} in forward at step 3")
    assert [(op["op"], op["line"]) for op in ops] == [
        (name, result.line()) for name in ("mul", "add", "exp")
    ]
    history = run.query(f"history of {place} named exp")
    assert [row["inf_count"] for row in history] == [0, 0, 0, 4]
    assert run.query(f"plot {place} named exp")[-1]["first_bad_step"] == 3
    values = run.query(f"values of {place}")
    assert (values[0]["value"], f"exp in forward at {place}" in repr(values)) == (math.inf, True)


def test_a_line_that_only_calls_stands_for_the_ops_under_it(run):
    ops = run.query(f"ops at {at('fit =')} named addmm at step 0")
    assert [op["module"] for op in ops] == ["layers.0", "layers.1", "layers.2"]
    assert len(run.query("ops in file agents.py named exp")) == 4


def test_a_near_miss_names_the_librarys_line(run):
    assert run.query("ops at agents.py:999").notices[0].endswith(at("optimizer.step"))


@pytest.mark.parametrize(
    "sentence",
    ["source", "lineage", "operands", "diff", "graph", "ops named exp", "first op with inf"],
)
def test_an_answer_shows_the_librarys_line(shown, sentence):
    assert at("spread =") in shown(sentence)


def test_a_saved_step_finds_the_librarys_line(run):
    assert run.capture().values(at("spread =")).tolist() == [math.inf] * 4
    assert run.capture().values(at("fit =")).shape == ()


def test_a_count_by_line_is_shown_by_the_librarys(result, run, shown):
    counts = dict(row.split() for row in shown("count ops in forward by line").splitlines()[2:])
    assert counts[at("spread =")] == str(4 * 3)
    assert f"train.py:{result.line()}" not in counts
    [row] = run.query("count ops named exp by line")
    assert row == {"file": result.why.origin["file"], "line": result.line(), "count": 4}


def test_a_dismissed_birth_and_its_fate_are_at_the_librarys_lines(python, tmp_path):
    result = run_with_the_library(python, tmp_path, "agents.attend(torch.ones(2))")
    listed = " ".join(repr(rows := nandbg.open(result.path).query("dismissed")).split())
    assert listed.startswith(f"{at('masked =')}: masked_fill in forward made Inf once")
    assert f"softmax at {at('masked.softmax')} gave finite values" in listed
    assert (rows[0]["line"], rows[0]["library_line"]) == (result.line("attend"), line("masked ="))
    with OpenRun(result.path) as source:
        assert f"<td>{at('masked =')}</td>" in report(source)


def test_the_path_names_the_calls_that_why_names(result, run):
    path = run.query("path")
    assert "SGD.step" in str(result.why)
    assert repr(path).splitlines()[-1].split()[-2:] == ["SGD.step", at("optimizer.step")]
    assert (path[0]["line"], path[0]["library_line"]) == (result.line(), line("spread ="))


def test_the_report_goes_by_a_hops_library_line(result):
    first, *rest = result.why.path
    told = replace(result.why, path=[{**first, "library": result.why.origin["library"]}, *rest])
    assert f"path   {at('spread =')} ->" in str(told)


def test_the_terms_are_the_librarys(result, run):
    terms = run.query("loss terms")
    assert [(one["term"], one["carries"]) for one in terms] == [
        ("0.5 * fit", False),
        ("0.1 * spread.mean()", True),
    ]
    assert (terms[0]["line"], terms[0]["library_line"]) == (result.line(), line("loss ="))


def test_the_terms_of_the_users_own_sum_keep_their_names(python, tmp_path):
    body = """
    weight = torch.ones(2, requires_grad=True)
    (weight.sum() + agents.penalty(weight)).backward()
    """
    terms = nandbg.open(run_with_the_library(python, tmp_path, body).path).query("loss terms")
    assert [one["term"] for one in terms] == ["weight.sum()", "agents.penalty(weight)"]


def test_headroom_and_tables_go_by_module(run, shown):
    room = run.query("headroom")
    assert (room[0]["library_line"], room[0]["decades"]) == (line("spread ="), 0)
    assert {"layers.1", "layers.2"} <= {one["module"] for one in room}
    for text in map(shown, ("headroom", "top 9 ops by norm named addmm")):
        assert "layers.1" in text
        assert max(map(len, text.splitlines())) <= 80


def test_the_page_shows_the_origins_line_in_the_library(result):
    with OpenRun(result.path) as source:
        page = report(source)
    assert f"in Agent.learn, {at('spread =')}" in page
    assert "30 * step).exp()" in page
