"""The names of the files in a store."""

import os

import pytest

from nandbg._base.errors import NandbgError
from nandbg._store.layout import Store, is_run_id, new_run_id, run_id_of

EARLY, LATE = "z.1-20300101-000000-000000", "a-20300102-000000-000000"


@pytest.fixture
def store():
    store = Store.at()
    store.create()
    return store


@pytest.mark.parametrize("name", ["../../up", "première/2", "...", "x" * 500])
def test_any_name_gives_a_run_id_that_stays_in_the_store(store, name):
    run = new_run_id(name)
    assert is_run_id(run)
    store.ring(run, "f" * 64).touch()
    assert [run_id_of(ring) for ring in store.rings()] == [run]
    assert store.trace(run).parent == store.folder


def test_runs_are_listed_latest_first_even_with_only_a_ring(store):
    store.trace(EARLY).touch()
    store.ring(LATE, "1").touch()
    store.ring("not a run", "1").touch()
    assert store.traces() == [store.trace(LATE), store.trace(EARLY)]
    assert store.rings(EARLY) == []


def test_only_a_new_store_hides_itself_from_git(store, tmp_path):
    assert (store.folder / ".gitignore").read_text() == "*\n"
    Store.at(tmp_path).create()
    assert not (tmp_path / ".gitignore").exists()


def test_a_store_that_cannot_be_made_says_why(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(NandbgError, match="it is a file"):
        Store.at("taken").create()


def test_a_long_path_s_socket_is_short_private_and_its_own(store, tmp_path):
    assert Store(tmp_path.parent / "s").socket().parent.name == "s"
    one, other = (Store.at(tmp_path / (letter * 120)).socket() for letter in "ab")
    assert one != other
    assert len(os.fsencode(one)) < 100
    assert one.parent.stat().st_mode & 0o077 == 0


def test_a_job_keeps_the_first_run_that_was_proposed(store):
    assert [store.run_of_job("job", run) for run in (EARLY, LATE)] == [EARLY, EARLY]
    assert store.run_of_job("another", LATE) == LATE
