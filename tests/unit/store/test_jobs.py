"""Which launches are one run under Slurm and torchrun, and what they are called."""

import pytest

from nandbg._store import jobs
from nandbg._store.layout import Store, new_run_id
from nandbg._store.removal import remove
from nandbg._store.settings import launch_for

GATHERING = jobs._GATHERING
BATCH = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "sweep", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}


def task(number, step=0, **more):
    place = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": str(step), "SLURM_PROCID": str(number)}
    return BATCH | place | more


def node(number, attempt):
    return {
        "TORCHELASTIC_ERROR_FILE": f"/t/{attempt}{number}/attempt_0/0/error.json",
        "GROUP_RANK": str(number),
        "GROUP_WORLD_SIZE": "2",
        "MASTER_ADDR": "first",
    }


def launched(variables, script="train.py", **settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        launch = launch_for(None, script, **settings)
        return launch, launch.identity("main", [])


def pattern(*launches):
    """The runs, numbered as they first appear."""
    runs = [launched(variables)[0].run for variables in launches]
    return [list(dict.fromkeys(runs)).index(run) for run in runs]


def test_a_step_s_tasks_are_one_run_with_the_job_s_name_and_their_own_ranks():
    (first, one), (second, other) = launched(task(0)), launched(task(1))
    assert (first.run, first.name) == (second.run, "sweep-77")
    assert [(it["rank"], it["world_size"]) for it in (one, other)] == [(0, 2), (1, 2)]


def test_torchrun_s_rank_beats_slurm_s():
    _, identity = launched(task(1, RANK="9", WORLD_SIZE="16"))
    assert (identity["rank"], identity["world_size"]) == (9, 16)


def test_an_array_task_is_named_as_slurm_shows_it_and_a_given_name_wins():
    array = BATCH | {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "7"}
    assert [launched(array, name=name)[0].name for name in (None, "mine")] == ["sweep-70_7", "mine"]


def test_a_batch_script_s_own_programs_are_runs_of_their_own():
    assert pattern(BATCH, BATCH) == [0, 1]
    assert launched(BATCH)[1]["world_size"] is None


def test_each_step_is_a_run_and_so_is_each_program_that_its_tasks_run_in_turn():
    assert pattern(task(0), task(0), task(1), task(0, step=1), task(1)) == [0, 1, 0, 2, 1]


def test_torchrun_s_nodes_are_one_run_at_each_attempt():
    launches = [node(0, "a"), node(0, "a"), node(1, "a"), node(1, "b"), node(0, "b")]
    assert pattern(*launches) == [0, 0, 0, 1, 1]


def test_a_node_that_missed_an_attempt_long_ago_joins_the_new_one(monkeypatch):
    monkeypatch.setattr("nandbg._store.settings.new_run_id", lambda _: "a-20200101-000000-000000")
    monkeypatch.setattr(jobs, "_GATHERING", jobs.timedelta.max)
    long_ago = launched(node(0, "a"))[0].run
    monkeypatch.setattr("nandbg._store.settings.new_run_id", new_run_id)
    monkeypatch.setattr(jobs, "_GATHERING", GATHERING)
    one, other = (launched(node(number, "b"))[0].run for number in (1, 0))
    assert one == other != long_ago


def test_a_requeued_job_continues_the_same_program_s_earlier_part():
    first, _ = launched(task(0))
    launched(task(0, step=1), "evaluate.py")
    again, identity = launched(task(0, SLURM_RESTART_COUNT="2"))  # it never started the first time
    assert (first.continues, again.continues, identity["continues"]) == (None, first.run, first.run)
    assert again.run != first.run


def test_removing_a_run_removes_its_claims():
    launch, _ = launched(task(0))
    launched(task(1))
    store = Store.at()
    remove(store, store.trace(launch.run))
    assert list(store.job_folder.iterdir()) == []
