"""A name that torch has dropped would give a wrong phase or line in silence, so each is checked."""

import pytest

from nandbg.tracer._compat import survey
from nandbg.tracer._compat.versions import COMPILE_FLOORS, INSTALLED


@pytest.mark.parametrize(
    "moved", [survey.moved_for_lines, survey.moved_for_the_mode, survey.moved_for_samples]
)
def test_nothing_has_moved(moved):
    assert list(moved()) == []


@pytest.mark.parametrize("probe", COMPILE_FLOORS)
def test_what_compiling_needs_is_there_from_its_floor_on(probe):
    if COMPILE_FLOORS[probe] > INSTALLED:
        pytest.skip("this torch is below the floor")
    assert list(survey.moved_for_compiling(probe)) == []
