"""A trouble that has been noticed, and the latest records, from which some are told."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nandbg._format.evidence import IncidentDetails, TroubleCode
from nandbg._format.records import VALUE
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._probes.writer import RecordWriter

_MAX_RECORDS = 2**17  # the latest, so that reading them takes milliseconds


@dataclass
class Trouble:
    """What to warn of, if it lasts."""

    code: TroubleCode
    step: int  # where it began
    site: Site
    message: str = ""
    details: IncidentDetails = field(default_factory=IncidentDetails)


def records_since(writer: RecordWriter, position: int) -> tuple[int, NDArray[np.void]]:
    """With the id of the first."""
    end = writer.position()
    first, data = writer.ring.records(max(position, end - _MAX_RECORDS), end)
    return first, np.frombuffer(data, VALUE)
