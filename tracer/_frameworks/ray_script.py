"""Giving Ray's workers the text of the driver's script, which is not on other machines' disks.

Ray sends a script's functions as bytecode, and a report shows their lines.
"""

import json
import linecache
import sys
from typing import Any

from nandbg._base.notices import swallowing

# Where Ray keeps the job's own functions, so that it deletes this with them.
_NAMESPACE, _KEY = b"fun", "FunctionsToRun:{job}:nandbg"
_SECONDS = 2.0  # the process has just spoken to Ray's head


def publish(ray: Any) -> None:
    with swallowing("passing the script on"):
        file = getattr(sys.modules["__main__"], "__file__", "")
        if lines := linecache.getlines(file):
            script = json.dumps([file, lines]).encode()
            _head(ray).internal_kv_put(_key(ray), script, True, _NAMESPACE, _SECONDS)


def fetch(ray: Any) -> None:
    """Call it before the first op, so that training never waits for it."""
    with swallowing("fetching the driver's script"):
        if script := _head(ray).internal_kv_get(_key(ray), _NAMESPACE, _SECONDS):
            file, lines = json.loads(script)
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def _head(ray: Any) -> Any:
    return ray.experimental.internal_kv.internal_kv_get_gcs_client()


def _key(ray: Any) -> bytes:
    return _KEY.format(job=ray.get_runtime_context().get_job_id()).encode()
