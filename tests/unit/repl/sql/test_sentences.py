"""A sentence and the rows that it selects from the trace in query_traces.py."""

import pytest
from query_traces import RANK_1, SCRIPT, Trace

from nandbg.repl._commands import COMMANDS
from nandbg.repl._language.parser import branches, parse

OTHER_RANK = RANK_1 + 1

OP_IDS = [
    ("first op producing NaN in backward at step 2", [207]),
    ("first op producing inf", [OTHER_RANK]),
    ("last op producing inf", [204]),
    ("last 3 ops", [305, 307, 309]),
    ("first 2 ops", [1, 2]),
    ("ops producing nan", [207]),
    ("ops with nan", [207, 209]),
    ("ops with non-finite on rank 0", [204, 207, 209]),
    ("ops producing nan or inf", [OTHER_RANK, 204, 207]),
    ("ops on rank 1", [OTHER_RANK]),
    ("ops in input between steps 1 and 2", [101, 201]),
    ("ops in input between step 2 and step 1", [101, 201]),
    ("ops in optimizer before step 1", [9]),
    ("ops in optimizer after step 2", [309]),
    ("ops in optimizer since step 2", [209, 309]),
    ("ops in optimizer after step 0 and before step 2", [109]),
    ("ops at step 0 in module encoder", [2]),
    ("ops at step 0 in module encoder.*", [2]),
    ("ops at step 0 in module encoder*", [2, 3]),
    ("ops at step 0 in module policy.encoder.0", [2]),
    ("ops at step 0 in module policy", [2, 3]),
    ("ops at step 0 at train.py:23", [4, 7]),
    ("ops at step 0 at 'my project/train.py':23", [4, 7]),
    ('ops at step 0 at "/home/me/my project/train.py:23"', [4, 7]),
    ("ops at step 0 at line 5", [3]),
    ("ops at step 0 in file ./n.py", [3]),
    ("ops at step 0 named log", [4]),
    ("ops at step 0 named log*", [3, 4]),
    ("ops at step 0 named entropy", [5]),
    ("ops at step 0 in node logbackward0", [7]),
    ("ops where max > 1e4", [302]),
    ("ops where max >= 10,000", [202, 302]),
    ("ops where max>50 and step<2 or nan_count=4", [102, 209]),
    ("ops where max > 50 and (step < 2 or step > 2)", [102, 302]),
    ("ops where max > 50 or nan_count > 0 and at step 2", [202, 207, 209]),
    ("ops where is_birth = true and phase != Forward", [207]),
    ("ops where max < inf and node != LogBackward0 with nan", [209]),
    ("top 2 ops by max", [302, 202]),
    ("top 1 op by nan_count in backward", [207]),
    ("inputs of 207", [204, 203]),
    ("consumers of op 203", [204, 207]),
    ("show 206", [206]),
    ("graph at step 1", [106, 108]),
    ("graph", [306, 308]),
]

GRADIENTS = [
    ("gradients with nan", [(2, "encoder.0.weight")]),
    ("gradients with nan before clipping", []),
    ("gradients with inf before clipping", [(2, "encoder.0.weight")]),
    ("gradients with inf after clipping", []),
    ("last gradient of encoder", [(1200, "encoder.0.weight")]),
    ("first 2 gradients of policy.head.*", [(0, "head.bias"), (1, "head.bias")]),
    ("gradients of *.bias at step 1", [(1, "head.bias")]),
    ("top 1 gradient by norm", [(2, "encoder.0.weight")]),
    ("top 1 gradient at step 1", [(1, "encoder.0.weight")]),
    ("top 1 gradient by norm after clipping at step 1", [(1, "head.bias")]),
    ("gradients where norm > 2 before step 1", [(0, "encoder.0.weight")]),
]

COUNTS = [
    ("count ops", [[29]]),
    ("count ops with nan at step 1", [[0]]),
    ("count ops producing non-finite by step", [[1, 1], [2, 2]]),
    ("count ops with non-finite by phase", [["forward", 2], ["backward", 1], ["optimizer", 1]]),
    ("count ops producing nan by line", [["/home/me/my project/train.py", 23, 1]]),
    ("count gradients with nan by parameter", [["policy", "encoder.0.weight", 1]]),
]


@pytest.fixture
def selected(training_run):
    """The rows of a sentence's SQL, without the checks that its answer adds."""

    def selected(text):
        [sentence] = branches(parse(text))
        return training_run.sql(COMMANDS[sentence.data].sql(sentence))

    return selected


@pytest.mark.parametrize(("sentence", "ids"), OP_IDS)
def test_selects_ops(selected, sentence, ids):
    assert [row["id"] for row in selected(sentence).dicts()] == ids


@pytest.mark.parametrize(("sentence", "expected"), GRADIENTS)
def test_selects_gradients(selected, sentence, expected):
    assert [(row["step"], row["name"]) for row in selected(sentence).dicts()] == expected


@pytest.mark.parametrize(("sentence", "expected"), COUNTS)
def test_counts(selected, sentence, expected):
    assert selected(sentence).rows == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "sentence",
    [sentence for sentence, _ in OP_IDS[::3] + GRADIENTS[::3] + COUNTS[::2]]
    + ["history of train.py:23", "show 204", "graph", "\\d", "ops where max = nan"],
)
def test_explained_sql_can_be_pasted_back(ask, rows, sentence):
    assert rows(ask(f"explain {sentence}").out) == rows(sentence)


def test_explain_before_sql_shows_the_plan(ask):
    assert "raw.ops" in ask("explain select id from ops").out


def test_show_has_only_the_users_frames(rows):
    assert [frame["line"] for frame in rows("show 204")[0]["stack"]] == [23, 50]


def test_graph_links_nodes_to_each_other_and_to_forward_ops(rows):
    log, accumulate = rows("graph at step 2")
    assert (log["next_nodes"], log["forward_op"], log["forward_id"]) == ([208], "log", 204)
    assert (accumulate["next_nodes"], accumulate["parameter"]) == ([], "encoder.0.weight")


def test_history_covers_forward_and_backward(rows):
    bad = [row for row in rows("history of train.py:23") if row["first_step"] == 2]
    counts = [(row["op"], row["nan_count"], row["inf_count"]) for row in bad]
    assert counts == [("log", 0, 3), ("div", 2, 0)]


def test_history_is_thinned_without_losing_extremes(tmp_path, rows):
    with Trace(tmp_path / "long.duckdb") as trace:
        trace.site(1, "forward", "watch", 3, name="scale")
        for step in range(60):
            trace.op(step + 1, step, 1, high=99.0 if step == 31 else 1.0)
    ranges = rows("history of scale", trace.path)
    assert [row["first_step"] for row in ranges] == list(range(0, 60, 3))
    assert [(row["first_step"], row["last_step"]) for row in ranges if row["max"] > 1] == [(30, 32)]


def test_a_line_stands_for_what_it_called_only_if_it_ran_nothing_itself(tmp_path, rows):
    with Trace(tmp_path / "calls.duckdb") as trace:
        trace.add("frames", id=9, file=SCRIPT, line=30, is_user=True)
        trace.site(1, "forward", "exp", 10, callers=[2, 9])
        trace.site(2, "forward", "mul", 20, callers=[9])
        trace.op(1, 0, 1)
        trace.op(2, 0, 2)
    found = {line: rows(f"ops at train.py:{line}", trace.path) for line in (20, 30)}
    assert {line: [op["id"] for op in ops] for line, ops in found.items()} == {20: [2], 30: [1, 2]}
