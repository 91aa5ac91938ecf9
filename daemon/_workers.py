"""Forgetting short-lived processes: each epoch starts more, which describe the same code."""

import duckdb

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.upgrade import tables_in

# Those that ended long enough ago to be summarised, and on which no verdict or finding rests.
# The latest before the first harm are kept too, since its batch may have come from one of them.
_FORGETTABLE = f"""
    SELECT process FROM raw.processes
    WHERE ended IS NOT NULL AND failure IS NULL AND lost_events = 0
        AND coalesce(open_suspicion, 0) = 0
        AND last_batch <= (SELECT summarised_batch FROM raw.run)
        AND process NOT IN (
            SELECT DISTINCT id // {PROCESS_SPAN} FROM (
                SELECT id FROM raw.incidents UNION ALL SELECT id FROM raw.warnings
                UNION ALL SELECT id FROM raw.steps
                UNION ALL SELECT min(id) FROM raw.unwatched GROUP BY what, hides_harm))
        AND (role = 'loader' OR role IN ('child', 'ray worker') AND trial IS NULL
            AND process NOT IN (
                SELECT id // {PROCESS_SPAN} FROM raw.handoffs
                UNION SELECT site_id // {PROCESS_SPAN} FROM raw.outliers))
    QUALIFY row_number() OVER (ORDER BY process) > $1
        AND row_number() OVER (
            PARTITION BY started < (SELECT min(time) FROM raw.incidents) ORDER BY process DESC
        ) > $1"""


def forget_old_workers(connection: duckdb.DuckDBPyConnection, kept: int) -> None:
    """All but that many of the earliest and of the latest, inside the caller's transaction."""
    old = [process for [process] in connection.execute(_FORGETTABLE, [kept]).fetchall()]
    if len(old) < kept:  # not for a few: it reads every table
        return
    for table, (first, *_) in tables_in(connection).items():
        if table != "run":  # every other table starts with its process, or with one of its ids
            owner = first if first == "process" else f"{first} // {PROCESS_SPAN}"
            connection.execute(
                f"DELETE FROM raw.{table} WHERE {owner} IN (SELECT unnest(?::BIGINT[]))", [old]
            )
