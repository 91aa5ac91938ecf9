"""The time for which replays may hold a run up."""

import time


class OutOfTime(Exception):
    """The replay has had all the time that the run may be held up for."""


def check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfTime
