"""The fixed-width records that probes write and the daemon reads.

Every record is 96 bytes, little-endian and naturally aligned, so that C++ can write it as a
struct. A record's id is its position in the ring; 0 means "none".
"""

import struct
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from nandbg._format.ring import RECORD_BYTES
from nandbg._format.schema import COUNTERS

SIZE = RECORD_BYTES
INLINE_INPUTS = 4  # as many as fill a VALUE
MAX_INPUTS = 16384  # a position has 16 bits, and one huge `cat` must not flood the ring
UNKNOWN_COUNT = 0xFFFFFFFF
SOME = -1  # in place of a parameter's count: more than none, but not counted

HAS_NAN, HAS_INF, BORN_NAN, BORN_INF = 1, 2, 4, 8  # a VALUE's flags


class Kind(IntEnum):
    """A record's first byte, which says how the rest is laid out."""

    VALUE = 1  # one output of one op
    MORE_INPUTS = 2  # inputs of a VALUE past the inline ones
    NODE = 3  # an autograd node; its inputs are the nodes it sends gradients to
    MORE_LINKS = 4  # links of a NODE past the inline ones
    PARAMETER = 5  # one parameter at one step
    STEP = 6
    PENDING = 7  # a VALUE whose statistics are still on a device; it is never shipped


def _record(*fields: tuple[str | None, str]) -> np.dtype[np.void]:
    """Its kind, and then these. A field without a name is bytes that this kind does not use."""
    placed, offset = {}, 0
    for name, format in (("kind", "u1"), *fields):
        if name is not None:
            placed[name] = (format, offset)
        offset += np.dtype(format).itemsize
    formats, offsets = zip(*placed.values(), strict=True)
    return np.dtype({"names": [*placed], "formats": formats, "offsets": offsets, "itemsize": SIZE})


def _unused(size: int) -> tuple[None, str]:
    return None, f"V{size}"


_FLAGS, _SITE, _STEP = ("flags", "u1"), ("site", "<u4"), ("step", "<i8")
_INPUTS = ("inputs", f"({INLINE_INPUTS},)<u8")
# `link` counts back from this record to its autograd node's.
_OUTPUT = (_FLAGS, ("output", "<u2"), _SITE, ("layout", "<u4"), ("link", "<u4"), _STEP)

# A statistic that is NaN, or a count of UNKNOWN_COUNT, was not measured.
VALUE = _record(
    *_OUTPUT,
    ("nan_count", "<u4"),
    ("inf_count", "<u4"),
    *((name, "<f8") for name in ("min", "max", "mean", "norm")),
    _INPUTS,
)
# `slot` is where the statistics will be. It wrote between bytes `start` and `end` of its storage,
# all of them if `is_solid`, and `left_in_place` is the earlier write that it did not cover.
PENDING = _record(
    *_OUTPUT,
    *(("slot", "<u4"), ("reads_part", "u1"), ("is_solid", "u1"), ("padding", "<u2")),
    *((name, "<u8") for name in ("left_in_place", "start", "end", "unused")),
    _INPUTS,
)
# MORE_INPUTS and MORE_LINKS. `distance` counts back to the record that this one continues, and
# `position` is where its first input stands among that record's.
CONTINUATION = _record(
    _unused(1), ("position", "<u2"), _unused(8), ("distance", "<u4"), _STEP, _unused(40), _INPUTS
)
# `parameter` is the one that an AccumulateGrad node fills.
NODE = _record(
    *(_unused(3), _SITE, ("parameter", "<u4"), _unused(4), _STEP),
    *(("forward", "<u8"), _unused(32), _INPUTS),
)
# Each triple is a norm, a NaN count and an Inf count.
PARAMETER = _record(
    *(_unused(3), ("parameter", "<u4"), _unused(8), _STEP),
    *((moment, "(3,)<f8") for moment in ("weight", "grad", "clipped")),
)
# A counter that the framework lacks is NaN.
STEP = _record(
    *(_FLAGS, _unused(2), _SITE, ("optimizer", "<u4"), _unused(4), _STEP),
    *((name, "<f8") for name in ("loss", "learning_rate", "time", *COUNTERS)),
    ("optimizer_step", "<i8"),
)
SKIPPED, HAS_LOSS, HAS_LEARNING_RATE = 1, 2, 4  # a STEP's flags

_VALUE = struct.Struct("<BBHIIIqII4d4Q")
pack_value, pack_value_into = _VALUE.pack, _VALUE.pack_into
pack_pending = struct.Struct("<BBHIIIqI??2x3Q8x4Q").pack
pack_node = struct.Struct("<BBHIIIqQ32x4Q").pack
pack_parameter = struct.Struct("<B3xI8xq9d").pack
pack_step = struct.Struct("<BB2xII4xq7dq8x").pack
_pack_more = struct.Struct("<BxH8xIq40x4Q").pack


def pack_continuations(kind: Kind, step: int, inputs: Sequence[int]) -> bytes:
    """The records that follow one whose inputs do not fit inline."""
    padded = (*inputs[:MAX_INPUTS], *(0,) * INLINE_INPUTS)
    starts = range(INLINE_INPUTS, len(padded) - INLINE_INPUTS, INLINE_INPUTS)
    return b"".join(
        _pack_more(kind, start, distance, step, *padded[start : start + INLINE_INPUTS])
        for distance, start in enumerate(starts, 1)
    )
