"""The typed readers, on traces that the tracer recorded."""

import pytest

from nandbg._base.errors import NandbgError
from nandbg._format.evidence import BirthDetails, IncidentDetails, Provenance
from nandbg._reading import births, evidence, handoffs, numbering, pages, series, watched
from nandbg._reading.history import Histories, was_always_finite
from nandbg._reading.source_lines import source_lines
from nandbg._reading.unheard import unheard_findings


def first_causes(run, index=0):
    id = evidence.incidents(run)[index]["id"]
    return evidence.causes(run, [id])[id]


@pytest.mark.parametrize("name", ["backward", "environment_in_a_child", "deferred", "ranks"])
def test_stored_details_have_only_the_fields_that_their_types_declare(name, stored):
    for index, incident in enumerate(evidence.incidents(stored(name))):
        assert incident["details"].keys() <= IncidentDetails.__annotations__.keys()
        for cause in first_causes(stored(name), index):
            assert cause.birth["details"].keys() <= BirthDetails.__annotations__.keys()


def test_causes_come_earliest_first_each_with_its_path(stored):
    origin, later = first_causes(stored("inf_then_nan"))
    assert (origin.site["op"], origin.birth["kind"], later.birth["kind"]) == ("log", "inf", "nan")
    assert origin.birth["provenance"] is Provenance.COMPUTED
    assert [hop["op"] for hop in origin.hops[:3]] == ["log", "add", "_softmax"]


def test_a_finding_without_causes_has_an_empty_list(stored):
    assert evidence.causes(stored("forward"), [999]) == {999: []}


def test_a_row_that_lacks_a_declared_field_is_refused():
    with pytest.raises(KeyError, match="line"):
        evidence.as_typed(evidence.LibraryFrame, {"file": "a.py"})


def test_births_are_counted_and_their_fates_found(stored):
    run = stored("healthy_with_a_mask")
    [mask] = births.uncited(run, set())
    assert births.count(run) == (mask["births"], 1) == (4, 1)
    assert mask["provenance"] is Provenance.DELIBERATE
    fates = evidence.fates(run, {mask["site"]})
    assert [(fate["fate"], fate["op"]) for fate in fates] == [("absorbed", "_softmax")]


def test_a_cited_birth_is_left_out(stored):
    run = stored("forward")
    [origin] = first_causes(run)
    assert origin.birth["site_id"] in [one["site"] for one in births.uncited(run, set())]
    rest = births.uncited(run, {origin.birth["id"]})
    assert [one for one in rest if not one["is_after_harm"]] == []


def test_a_call_is_kept_on_the_host_but_not_when_statistics_are_deferred(stored):
    kept, deferred = (
        births.kept_call(stored(name), first_causes(stored(name))[0].birth["id"])
        for name in ("forward", "deferred")
    )
    assert b"div" in kept.packed
    assert (kept.float64_avoids, kept.was_run_again) == (False, True)
    assert (deferred.packed, deferred.float64_avoids, deferred.was_run_again) == (None, None, False)


def test_a_batch_is_matched_by_its_contents_and_an_observation_only_guessed(stored):
    run = stored("loader_worker")
    match = handoffs.by_content(run, first_causes(run)[0], may_guess=False)
    assert (numbering.process_in(match.handoff_id), match.is_certain) == (1, True)
    run = stored("environment_in_a_child")
    assert handoffs.by_content(run, first_causes(run)[0], may_guess=False) is None
    assert not handoffs.by_content(run, first_causes(run)[0], may_guess=True).is_certain
    assert not handoffs.has_any(stored("forward"))


def test_a_history_has_a_range_for_each_step_up_to_its_record(stored):
    run = stored("forward")
    birth = first_causes(run)[0].birth
    numerator, divisor = Histories(run).of(birth["input_ids"], set())
    assert (divisor.record["op"], divisor.ranges[-1]) == ("std", (6, 0, 0))
    assert [one.step for one in numerator.ranges] == list(range(7))
    assert Histories(run).of(birth["input_ids"], {numerator.record["site_id"]}) == [divisor]
    finite = [was_always_finite(run, birth["site_id"], step) for step in (0, 6, 7)]
    assert finite == [False, True, False]


def test_names_come_in_the_order_asked_for(stored):
    run = stored("backward")
    [(first, name), *_, (last, last_name)] = run.sql(
        "SELECT id, concat_ws('.', model, name) FROM raw.parameters ORDER BY id"
    ).rows
    assert numbering.parameter_names(run, 0, [last, 999, first]) == [last_name, name]


def test_a_step_that_never_ended_has_no_counters(stored):
    run = stored("forward", "UPDATE raw.steps SET epoch = step // 2")
    assert [numbering.step_counters(run, 0, step) for step in (5, 99)] == [{"epoch": 2}, None]


def test_a_loop_is_unnumbered_only_if_no_step_was_taken(stored):
    site = first_causes(stored("forward"))[0].birth["site_id"]
    assert not watched.loops_without_steps(stored("forward"), site)
    assert watched.loops_without_steps(stored("forward", "DELETE FROM raw.steps"), site)


def test_source_lines_are_in_order_and_each_there_once(stored):
    lines = [one for one in source_lines(stored("forward")) if one.file == "/project/train.py"]
    assert [one.line for one in lines] == sorted({one.line for one in lines})
    assert "    loss.backward()" in [one.text for one in lines]


@pytest.mark.parametrize(
    ("name", "elsewhere"),
    [("drift", "incidents"), ("healthy_with_a_warning", "warnings"), ("healthy_with_a_mask", None)],
)
def test_findings_are_unheard_only_at_another_stderr(name, elsewhere, stored):
    assert unheard_findings(stored(name), "terminal") is None
    assert unheard_findings(stored(name), "a log") == elsewhere


def test_pages_hold_every_row_once(stored, monkeypatch):
    monkeypatch.setattr(pages, "_PAGE", 100)
    run, rows = stored("drift"), "SELECT step, id FROM ops"
    found = [page.rows for page in pages.pages(run, rows)]
    assert sorted(row for page in found for row in page) == sorted(run.sql(rows).rows)
    assert max(map(len, found)) < 200 < sum(map(len, found))


def test_a_span_is_of_the_harmed_process_and_ends_soon_after_the_harm(stored):
    run = stored("drift")
    harm = evidence.incidents(run)[0]["step"]
    assert series.span_of(run) == (0, 0, harm + harm // 20)
    assert series.span_of(run, first=80) == (0, 80, 89)
    with pytest.raises(NandbgError, match="It has steps 0 to 89"):
        series.span_of(run, first=90)
    ranks = stored("ranks")
    assert series.process_of(ranks) == series.process_of(ranks, 1) != series.process_of(ranks, 0)
    with pytest.raises(NandbgError, match="no rank 2"):
        series.process_of(ranks, 2)


def test_pooled_points_keep_the_extremes_and_the_first_bad_step(stored):
    run = stored("forward")
    losses = [loss for [loss] in run.sql("SELECT loss FROM steps ORDER BY step").rows]
    [curve] = series.of_steps(run, series.Span(0, 0, 7), "loss", points=2).values()
    assert curve.points == [
        (3, min(losses[:4]), max(losses[:4]), None),
        (7, min(losses[4:6]), max(losses[4:6]), 6),
    ]


def test_a_layers_norm_is_that_of_its_parameters_together():
    parameters = {"a.weight": [(0, 3, 3, None)], "a.bias": [(0, 4, 4, 0)], "b": [(0, 1, 1, None)]}
    points = {name: [series.Point(*one) for one in some] for name, some in parameters.items()}
    layers = series.by_layer(points, series.Span(0, 0, 0), 9)
    assert layers == {"a": [(0, 5, 5, 0)], "b": [(0, 1, 1, None)]}
