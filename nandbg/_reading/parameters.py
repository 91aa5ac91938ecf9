"""A run's parameters, and when each became non-finite."""

from typing import NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source

_FULL_NAMES = f"""
    SELECT id % {PROCESS_SPAN}, concat_ws('.', model, name) FROM raw.parameters
    WHERE id // {PROCESS_SPAN} = {{process}}"""
_FIRST_HITS = f"""
    SELECT parameter_id % {PROCESS_SPAN},
        min(step) FILTER (NOT isfinite(grad_norm + coalesce(clipped_norm, 0))),
        min(step) FILTER (NOT isfinite(weight_norm))
    FROM raw.gradients WHERE id // {PROCESS_SPAN} = {{process}} AND step >= {{since}}
    GROUP BY 1 ORDER BY 1"""


class FirstHit(NamedTuple):
    """The first steps at which a parameter's gradient and its weights held NaN or Inf."""

    parameter: int  # as its own process numbers them, which an incident's details do too
    gradient: int | None
    weights: int | None


def first_hits(source: Source, process: int, since: int) -> list[FirstHit]:
    rows = source.sql(_FIRST_HITS.format(process=process, since=since)).rows
    return [FirstHit(*row) for row in rows]


def full_names(source: Source, process: int) -> dict[int, str]:
    """Each with its model's name in front, by the process's own number for the parameter."""
    return dict(source.sql(_FULL_NAMES.format(process=process)).rows)


def ids_and_names(source: Source, process: int) -> dict[int, str]:
    """The same, by the trace's ids."""
    return {process * PROCESS_SPAN + n: name for n, name in full_names(source, process).items()}


def all_names(source: Source) -> list[str]:
    """Those of every process, each once and in alphabetical order."""
    statement = "SELECT DISTINCT name FROM raw.parameters WHERE name IS NOT NULL ORDER BY name"
    return [name for [name] in source.sql(statement).rows]


def module_hit_in(source: Source, incident: int) -> str | None:
    """The module in which an incident was found, such as a norm layer with bad statistics."""
    site = f"SELECT site_id FROM raw.incidents WHERE id = {incident}"
    found = source.sql(f"SELECT module FROM sites WHERE site IN ({site})").rows
    return next((module for [module] in found), None)
