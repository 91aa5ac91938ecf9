"""A run whose queries Ctrl-C can always stop."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from nandbg._runs import OpenRun
from nandbg._sql import Rows


class InterruptibleRun(OpenRun):
    """DuckDB misses signals while the caller waits for a worker, so call it from another thread."""

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        if self._file is None and self._daemon is None:
            super().sql("SELECT 1")  # settles which of the two answers
        if self._file is None:
            return super().sql(statement, parameters)
        with ThreadPoolExecutor(1) as pool:
            query = pool.submit(super().sql, statement, parameters)
            try:
                return query.result()
            finally:
                while not query.done():
                    self._file.interrupt()
                    wait([query], timeout=0.05)
