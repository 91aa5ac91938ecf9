"""The labelled scripts in tests/cases, each in a process of its own."""

import tomllib

import pytest
from programs import CASES, MARK

import nandbg
from nandbg._base.errors import NandbgError
from nandbg._diagnosis.reasons import GENERIC
from nandbg._reading.runs import OpenRun
from nandbg._render.repro import reproducer

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]

LABELS = tomllib.loads((CASES / "cases.toml").read_text())
HARDER = tomllib.loads((CASES / "harder" / "cases.toml").read_text())
EXPLANATIONS = tomllib.loads((CASES / "explanations.toml").read_text())
FIELDS = ("phase", "step", "op", "node", "kind")


@pytest.mark.parametrize("name", LABELS)
def test_case(name, python, tmp_path, probe):
    label, expected = LABELS[name], EXPLANATIONS.get(name, {})
    source = (CASES / f"{name}.py").read_text()
    result = python.run(tmp_path / "traced", source, NANDBG_PROBE=probe)
    assert result.why.verdict == label["verdict"], str(result.why)
    if label["verdict"] == "healthy":
        check_healthy(result, expected)
    else:
        check_origin(result, label)
        check_explanation(result, expected)
        check_reproducer(result, python, tmp_path / "repro")
        if name == "uninitialised_empty_parameter":  # no op has read it when it is found
            assert "was not replayed" in result.why.tested
        else:
            check_replay(result)


@pytest.mark.parametrize("name", HARDER)
@pytest.mark.long
def test_harder_case(name, python, tmp_path, probe):
    label, source = HARDER[name], (CASES / "harder" / f"{name}.py").read_text()
    result = python.run(tmp_path, source, NANDBG_PROBE=probe)
    assert result.why.verdict == label["verdict"], str(result.why)
    if label["verdict"] == "healthy":
        assert "approaching-limit" not in result.stderr
    else:
        check_origin(result, label)
        check_replay(result)


def check_healthy(result, expected):
    result.assert_healthy(expected.get("warnings", []))
    assert "harmed" not in result.stderr
    reasons = [row["reason"] for row in result.dismissed]
    if "dismissed" in expected:
        assert any(expected["dismissed"] in reason for reason in reasons), reasons
    else:
        assert reasons == []


def check_origin(result, label):
    origin = result.why.origin
    assert origin["file"] == str(result.folder / "train.py")
    assert origin["line"] in (result.line(MARK), label.get("also_line"))
    fields = [field for field in FIELDS if field in label]
    # One probe may see add_ where the other sees add.
    assert [str(origin[f]).rstrip("_") for f in fields] == [
        str(label[f]).rstrip("_") for f in fields
    ]
    assert result.stderr.count("nandbg: harmed") == 1
    assert f"train.py:{origin['line']}\n{origin['line']} | {origin['source']}\n" in result.stderr
    assert (origin["line"], origin["op"], origin["step"]) not in [
        (row["line"], row["op"], row["first_step"])
        for row in result.dismissed
        if row["births"] == 1 and "after the first harm" not in row["reason"]
    ]


def check_explanation(result, expected):
    why = result.why
    assert why.reason == expected["reason"]
    assert why.reason not in [reason.code for reason in GENERIC]
    assert why.fixes
    if "trend" in expected:
        assert why.trend["kind"] == expected["trend"], str(why)
    if "trend_of" in expected:
        assert expected["trend_of"] in why.trend["quantity"], str(why)
    for words in expected.get("says", []):
        assert words in " ".join(str(why).split())
    if "warned_steps_ahead" in expected:
        [warning] = why.warnings
        assert warning["code"] == "approaching-limit"
        assert warning["step"] <= why.origin["step"] - expected["warned_steps_ahead"]
        assert result.stderr.count(f"[approaching-limit]: {warning['message']}") == 1
        assert f"train.py:{warning['line']}" in warning["message"]


def check_reproducer(result, python, folder):
    with OpenRun(result.path) as run:
        if result.why.origin["phase"] == "input":
            with pytest.raises(NandbgError, match="torch did not compute"):
                reproducer(run)
            return
        script, remark = reproducer(run)
    rerun = python.run(folder, script, traced=False)
    assert rerun.status == 0, rerun.stdout + rerun.stderr
    assert rerun.stdout.splitlines()[-1] == remark.rstrip(".")
    assert ("nan" if result.why.origin["kind"] == "nan" else "inf") in rerun.stdout.split(
        "result:"
    )[1]


def check_replay(result):
    assert result.why.replays[0] == {"change": None, "outcome": "fails"}, result.why.tested
    (result.folder / "train.py").unlink()
    replay = nandbg.open(result.path).capture().replay()
    assert (replay.outcome, replay.origin) == ("fails", result.why.origin), str(replay)
