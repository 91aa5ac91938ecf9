"""Exporting one trial of a run."""

import duckdb
import pytest
from query_traces import RANK_1, write_training_run

from nandbg._reading.runs import OpenRun
from nandbg._render import parquet

OF_THE_SECOND_PROCESS = f"""
    UPDATE raw.processes SET trial = 'trial_' || process;
    INSERT INTO raw.ops (id, site_id, input0_id) VALUES ({RANK_1 + 2}, {RANK_1 + 1}, {RANK_1 + 1});
    INSERT INTO raw.nodes (id, site_id, input0_id)
        VALUES ({RANK_1 + 4}, {RANK_1 + 1}, {RANK_1 + 3});
    INSERT INTO raw.hyperparameters (optimizer_id) VALUES (1), ({RANK_1 + 1})"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    write_training_run(path := tmp_path_factory.mktemp("trials") / "run.duckdb")
    with duckdb.connect(path) as database:
        database.execute(OF_THE_SECOND_PROCESS)
    return path


def exported(trace, trial, folder):
    folder.mkdir()
    with OpenRun(trace, trial) as source:
        parquet.write_views(source, folder)
    files = folder.glob("*.parquet")
    return {file.stem: sorted(map(repr, duckdb.sql(f"FROM '{file}'").fetchall())) for file in files}


def test_each_row_of_every_view_is_in_the_export_of_exactly_one_trial(trace, tmp_path):
    whole, first, second = (
        exported(trace, trial, tmp_path / str(trial)) for trial in (None, "trial_0", "trial_1")
    )
    with OpenRun(trace) as source:
        assert set(whole) == {view for [view] in source.sql("SHOW TABLES").rows}
    for view in whole.keys() - {"run"}:
        assert sorted(first[view] + second[view]) == whole[view], view
    assert second["edges"] == [repr((RANK_1 + 1, RANK_1 + 2, 0))]
    assert second["node_edges"] == [repr((RANK_1 + 4, RANK_1 + 3, 0))]
    assert len(second["stacks"]) == len(second["hyperparameters"]) == 1
