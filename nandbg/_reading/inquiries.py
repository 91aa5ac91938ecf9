"""What the tracer's replays found out, and the outliers that environments gave."""

import json
from typing import NamedTuple, cast

from nandbg._format.evidence import BirthDetails
from nandbg._format.inquiry import Inquiry
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source


class Outlier(NamedTuple):
    """A finite observation or reward that was far larger than any before it."""

    site_id: int
    step: int
    details: BirthDetails


def inquiry_of(source: Source, finding_id: int) -> Inquiry:
    """Empty if its step was not replayed."""
    rows = source.sql("SELECT details FROM raw.inquiries WHERE finding_id = ?", [finding_id]).rows
    return cast(Inquiry, json.loads(rows[0][0])) if rows else Inquiry()


def inquiry_at(source: Source, process: int, step: int) -> Inquiry:
    """Into that step's loss, which had leapt. Empty if none was made."""
    statement = f"""
        SELECT finding_id FROM raw.inquiries
        WHERE finding_id // {PROCESS_SPAN} = {process}
            AND (details->>'of_the_loss_at')::BIGINT = ?"""
    rows = source.sql(statement, [step]).rows
    return inquiry_of(source, rows[0][0]) if rows else Inquiry()


def leaps(source: Source, process: int) -> list[int]:
    """The steps whose losses were inquired into."""
    statement = f"""
        SELECT (details->>'of_the_loss_at')::BIGINT AS at_step FROM raw.inquiries
        WHERE finding_id // {PROCESS_SPAN} = {process} AND at_step IS NOT NULL"""
    return [step for [step] in source.sql(statement).rows]


def outliers(source: Source) -> list[Outlier]:
    statement = "SELECT site_id, step, details FROM raw.outliers JOIN sites ON site = site_id"
    return [
        Outlier(site, step, json.loads(text)) for site, step, text in source.sql(statement).rows
    ]
