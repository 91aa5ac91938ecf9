"""Non-finite values that may be on their way to another process.

The sender stores their births, as it would for harm. The receiver's `input` birth notes what
arrived and when, and nandbg/_diagnosis/crossings.py joins the two.
"""

import time
import zlib
from typing import Any

import torch
from torch import Tensor

from nandbg.tracer._cache import Cache
from nandbg.tracer._journal import Journal, Priority
from nandbg.tracer._lineage import elements
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._lineage.ledger import Ledger
from nandbg.tracer._probe import Probe
from nandbg.tracer._sites import Site

_ALL_KEPT = 64  # for each way out and origin; after that, only the 128th, 256th and so on
_DIGESTED = 2**16  # elements


class Handoffs:
    def __init__(self, probe: Probe, journal: Journal, ledger: Ledger) -> None:
        self._probe, self._journal, self._ledger = probe, journal, ledger
        self._counts: Cache[tuple[int, int], int] = Cache()

    def sent(self, how: str, dense: Tensor | None, label: Label, site: Site) -> None:
        if not label:
            return
        key = (site.id, label[0].birth.site.id)
        count = self._counts.put(key, self._counts.get(key, 0) + 1)
        if how in ("pickle", "collective"):
            self._ledger.fate(label, "sent", site)
        if count > _ALL_KEPT and count.bit_count() > 1:
            return
        self._journal.introduce()
        row = arrival_of(None if how == "collective" else dense)
        row |= {"how": how, "step": self._probe.step, "site_id": site.id}
        self._journal.emit(Priority.FINDING, "handoffs", id=self._ledger.cite(label), **row)
        if count == 1:  # most do no harm, so only if there is room
            self._ledger.keep_operands(label[0].birth, Priority.EXAMPLE)
        if self._journal.launch.address:  # a local daemon reads the ring when it is asked
            self._journal.hurry()


def arrival_of(dense: Tensor | None) -> dict[str, Any]:
    """What both ends can tell about a tensor."""
    if dense is None or not dense.is_cpu:
        return {"time": time.time()}
    part = dense
    while part.numel() > _DIGESTED:
        part = part[0] if len(part) == 1 else part[: len(part) // 2]
    copy = (
        part.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    )
    checksum = zlib.crc32(elements.as_array(copy.view(torch.uint8)).tobytes())
    return {
        "time": time.time(),
        "digest": f"{dense.numel()}:{checksum:08x}",
        "dtype": str(dense.dtype).removeprefix("torch."),
    }
