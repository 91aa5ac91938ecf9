"""The labelled scripts in tests/cases/causes that need only torch."""

import pytest
from labelled import ON_TORCH_ALONE, check_case
from programs import is_sampled

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]


@pytest.mark.parametrize(
    "name",
    [n if is_sampled(n, 4) else pytest.param(n, marks=pytest.mark.long) for n in ON_TORCH_ALONE],
)
def test_case(name, python, tmp_path, probe):
    check_case(name, python, tmp_path, NANDBG_PROBE=probe)
