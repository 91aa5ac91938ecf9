"""What each `pack` function writes is what that kind's dtype reads."""

import numpy as np
import pytest

from nandbg._format import records
from nandbg._format.records import Kind


def read(data, dtype):
    return [
        {name: row[name].tolist() for name in dtype.names} for row in np.frombuffer(data, dtype)
    ]


@pytest.mark.parametrize(
    ("pack", "dtype", "count"),
    [
        (records.pack_value, records.VALUE, 17),
        (records.pack_parameter, records.PARAMETER, 12),
        (records.pack_step, records.STEP, 13),
    ],
)
def test_the_fields_come_in_the_order_of_the_arguments(pack, dtype, count):
    [row] = read(pack(*range(1, count + 1)), dtype)
    assert np.hstack(list(row.values())).tolist() == list(range(1, count + 1))


def test_a_node_names_its_parameter_and_its_forward_op():
    [row] = read(records.pack_node(Kind.NODE, 0, 0, 2, 3, 0, -4, 5, 6, 7, 8, 9), records.NODE)
    expected = {"site": 2, "parameter": 3, "step": -4, "forward": 5, "inputs": [6, 7, 8, 9]}
    assert row == {"kind": Kind.NODE, **expected}


def test_a_pending_record_has_a_value_s_head_and_inputs():
    data = records.pack_pending(*range(1, 9), True, False, 9, 10, 11, 13, 14, 15, 16)
    [pending], [value] = read(data, records.PENDING), read(data, records.VALUE)
    assert [pending[name] for name in ("slot", "left_in_place", "start", "end")] == [8, 9, 10, 11]
    assert (pending["reads_part"], pending["is_solid"]) == (True, False)
    assert (pending["step"], pending["inputs"]) == (7, [13, 14, 15, 16])
    assert all(pending[name] == value[name] for name in pending.keys() & value.keys())


def test_inputs_past_the_inline_ones_continue_in_further_records():
    assert records.pack_continuations(Kind.MORE_INPUTS, 7, range(1, 5)) == b""
    rows = read(records.pack_continuations(Kind.MORE_INPUTS, 7, range(1, 10)), records.CONTINUATION)
    assert [(row["distance"], row["position"], row["step"], row["inputs"]) for row in rows] == [
        (1, 4, 7, [5, 6, 7, 8]),
        (2, 8, 7, [9, 0, 0, 0]),
    ]
