"""How one parameter was trained: its norm, its optimizer's settings and its loss, step by step."""

import json
from typing import NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source

_POINTS = 2000  # the latest steps one by one, and as many from before them
_SERIES = """
    SELECT step, {figure} FROM {table} WHERE {where} AND step <= {step} AND isfinite({figure})
    QUALIFY row_number() OVER (ORDER BY id DESC) <= {points}
        OR row_number() OVER (ORDER BY id) % (count(*) OVER () // {points} + 1) = 1
    ORDER BY id"""
_SETTINGS = """
    SELECT h.optimizer_id, o.kind, o.name, h.step, h.site_id, h.details
    FROM raw.hyperparameters h JOIN raw.optimizers o ON o.id = h.optimizer_id
    WHERE h.step <= {step} AND (h.optimizer_id, h.param_group) IN (
        SELECT (optimizer_id, param_group) FROM raw.hyperparameters
        WHERE list_contains(parameter_ids, {parameter}) AND step <= {step}
        ORDER BY step DESC LIMIT 1)
    ORDER BY h.step"""
_GROWN_MOST = f"""
    SELECT parameter_id FROM raw.gradients
    WHERE step <= {{step}} AND isfinite(weight_norm) AND parameter_id IN (
        SELECT id FROM raw.parameters WHERE id // {PROCESS_SPAN} = {{process}} AND {{where}})
    GROUP BY 1 ORDER BY arg_max(weight_norm, id) / (arg_min(weight_norm, id) + 1) DESC LIMIT 1"""
_LEAF = """
    SELECT id, step FROM raw.nodes
    WHERE parameter_id = {parameter} AND step BETWEEN {first} AND {last}
    ORDER BY id {order} LIMIT 1"""


class Point(NamedTuple):
    """A figure at one step."""

    step: int
    value: float


class GroupSettings(NamedTuple):
    """A group's settings, from one step on."""

    optimizer_id: int
    kind: str
    name: str
    step: int
    site_id: int
    values: dict[str, float]


def weight_norms(source: Source, parameter: int, step: int) -> list[Point]:
    """After each update, up to that step's."""
    return _series(source, "raw.gradients", "weight_norm", f"parameter_id = {parameter}", step)


def gradient_norms(source: Source, parameter: int, step: int) -> list[Point]:
    return _series(source, "raw.gradients", "grad_norm", f"parameter_id = {parameter}", step)


def losses(source: Source, optimizer: int, step: int) -> list[Point]:
    return _series(source, "raw.steps", "loss", f"optimizer_id = {optimizer}", step)


def _series(source: Source, table: str, figure: str, where: str, step: int) -> list[Point]:
    statement = _SERIES.format(table=table, figure=figure, where=where, step=step, points=_POINTS)
    return [Point(*row) for row in source.sql(statement).rows]


def hyperparameters(source: Source, parameter: int, step: int) -> list[GroupSettings]:
    """Of the group that had the parameter at that step, oldest first."""
    rows = source.sql(_SETTINGS.format(parameter=parameter, step=step)).rows
    return [
        GroupSettings._make([*row[:-1], {k: float(v) for k, v in json.loads(row[-1]).items()}])
        for row in rows
    ]


def least_eps(source: Source, process: int, step: int) -> float | None:
    statement = f"""
        SELECT min(eps) FROM (
            SELECT arg_max(eps, step) AS eps FROM hyperparameters
            WHERE process = {process} AND step <= {step} GROUP BY optimizer_name, param_group)"""
    found: float | None = source.sql(statement).rows[0][0]
    return found


def grown_most(source: Source, process: int, step: int, shape: list[int] | None) -> int | None:
    """Of the parameters with this shape, or of them all."""
    where = "true" if shape is None else f"shape = {list(map(int, shape))}::BIGINT[]"
    rows = source.sql(_GROWN_MOST.format(process=process, step=step, where=where)).rows
    return rows[0][0] if rows else None


def leaf_of(source: Source, parameter: int, first: int, last: int, is_last: bool) -> list[int]:
    """The id and step of its first or last autograd node in these steps. Empty if none is kept."""
    order = "DESC" if is_last else "ASC"
    rows = source.sql(_LEAF.format(parameter=parameter, first=first, last=last, order=order)).rows
    return rows[0] if rows else []
