"""Replays healthy steps, and compares the weights and gradients with the program's, bit for bit.

Import it in a traced program. It then prints `identical` or `different` for two of the steps.
"""

import time

import torch

from nandbg._replay.machine import Machine
from nandbg._replay.private import plain_kernels
from nandbg._replay.step import Sparse
from nandbg.tracer import _api
from nandbg.tracer._capture import keeper, unwinding
from nandbg.tracer._capture.regions import Regions
from nandbg.tracer._capture.risk import Risks
from nandbg.tracer._torch.tensors import dense_part, view_of

STEPS = {2, 3}


def _bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def _audit(captures):
    taped = captures._tape.take()
    step = unwinding.step_on(taped)
    unwinding.fill(step, taped)
    live = [one for _, weight in captures._names.tensors() for one in (weight, weight.grad)]
    dense = [dense_part(one) for one in live if one is not None]
    wanted = {view_of(one, captures._tape.id_of(one)): one for one in dense}
    regions = Regions(step, *captures._compiled, captures._sites.by_id, time.monotonic() + 100)
    machine, written = Machine(step, run=regions.run), set()
    for entry in step.entries:  # not `machine.entries()`, which would free the results
        machine.run(entry)
        written |= {
            (one.value.values if isinstance(one.value, Sparse) else one.value).storage
            for one in entry.outputs
        }
    compared = [view for view in wanted if view.storage in written]
    same = [torch.equal(_bits(machine.heap.tensor(view)), _bits(wanted[view])) for view in compared]
    verdict = "identical" if len(same) > 1 and all(same) else "different"
    print(f"{verdict}\n", end="", flush=True)  # one write, so no other rank's lands inside it


def _after_update(self, was_skipped, original=keeper.Keeper.after_update):
    if self._steps in STEPS:
        parts = _api._session._parts
        was_hidden = parts.switch._gate.hide_thread(True)
        with plain_kernels():
            _audit(parts.captures)
        parts.switch._gate.hide_thread(was_hidden)
    original(self, was_skipped)


keeper.Keeper.after_update = _after_update
keeper._ALLOWANCE = 2**30  # for a copy of the weights and the optimizer's state
Risks.is_at_risk = lambda *_: True
if _api._session:
    _api._session._parts.captures._keeper.switch(True)
