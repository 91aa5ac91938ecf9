"""Non-finite values that left torch, and which of them a value that comes in may be."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from nandbg.tracer._cache import Cache
from nandbg.tracer._lineage.flow import can_reach
from nandbg.tracer._lineage.labels import Hop, Label, extended
from nandbg.tracer._sites import ENVIRONMENT, Site
from nandbg.tracer._stats import Stats, to_list

_KEPT_PER_SITE = 16  # the first few, and as many of the latest
_ROUTINE = 3  # escapes at one site
_FINGERPRINT = 8
_MAX_COMPARED = 2**18  # elements


@dataclass(frozen=True)
class _Escape:
    label: Label
    order: int
    pattern: tuple[int, int, int]  # elements, NaNs and Infs
    fingerprint: list[float]  # some of its finite values


class _Exit:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.first: list[_Escape] = []
        self.latest: deque[_Escape] = deque(maxlen=_KEPT_PER_SITE)


class Escapes:
    def __init__(self) -> None:
        self._exits: Cache[int, _Exit] = Cache()
        self._count = 0

    def left(self, dense: Tensor | None, stats: Stats, label: Label, hop: Hop) -> None:
        exit = self._exits.get(hop.site.id) or self._exits.put(hop.site.id, _Exit(hop.site))
        self._count += 1
        pattern = (1 if dense is None else dense.numel(), stats.nan, stats.inf)
        escape = _Escape(extended(label, hop), self._count, pattern, _fingerprint(dense))
        (exit.first if len(exit.first) < _KEPT_PER_SITE else exit.latest).append(escape)

    def latest(self) -> Label:
        last = [(exit.latest or exit.first)[-1] for exit in self._exits.values()]
        return max(last, key=lambda escape: escape.order).label if last else ()

    def behind(self, site: Site, stats: Stats, dense: Tensor | None) -> Label:
        """The label of the escaped value that most likely came back as this tensor or number."""
        best: tuple[tuple[int, int], Label] = ((0, self._count), ())
        for exit in self._exits.values():
            # What an environment gives is there to be trained on, however often it is bad.
            is_given = exit.site.op == ENVIRONMENT
            flows = None if is_given else can_reach(exit.site, site)
            escapes = 0 if is_given else len(exit.first)
            for escape in (*exit.first, *exit.latest):
                if stats.nan or escape.pattern[2]:  # Python makes NaN of Inf, but not Inf of NaN
                    strength = _strength(escape, flows, escapes, stats, dense)
                    if (strength, escape.order) > best[0]:
                        best = ((strength, escape.order), escape.label)
        return best[1]


def _strength(
    escape: _Escape, flows: bool | None, escapes: int, stats: Stats, dense: Tensor | None
) -> int:
    if dense is not None and _holds(dense, escape.fingerprint):
        return 4
    if flows is False:
        return 0
    if dense is not None and 1 < dense.numel() == escape.pattern[0]:
        return 3 if escape.pattern[1:] == (stats.nan, stats.inf) else 2 * bool(flows)
    # With only timing to go on, a value that leaves on every step is no evidence.
    return 2 if flows else int(escapes < _ROUTINE)


def _fingerprint(dense: Tensor | None) -> list[float]:
    if dense is None or not (1 < dense.numel() <= _MAX_COMPARED and dense.is_floating_point()):
        return []
    values = dense.reshape(-1)[:1024].float()
    # Round numbers turn up anywhere.
    telling = values[values.isfinite() & (values != values.bfloat16().float())]
    return [float(value) for value in to_list(telling.unique()[:_FINGERPRINT])]


def _holds(dense: Tensor, fingerprint: list[float]) -> bool:
    if len(fingerprint) < 3 or dense.numel() > _MAX_COMPARED or not dense.is_floating_point():
        return False
    wanted = torch.tensor(fingerprint, dtype=torch.float32, device=dense.device)
    return bool(torch.isin(wanted, dense.float()).all())
