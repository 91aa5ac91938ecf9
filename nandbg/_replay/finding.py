"""Finding the step that a run saved."""

from pathlib import Path

from nandbg._base.errors import NandbgError
from nandbg._diagnosis.diagnose import diagnose
from nandbg._reading.runs import OpenRun
from nandbg._replay import file
from nandbg._replay.private import plain_kernels
from nandbg._replay.step import Step
from nandbg._store.settings import readable_capture_bytes


def step_at(path: Path) -> Step:
    with plain_kernels():
        return file.load(path, readable_capture_bytes())


def step_of(run: OpenRun) -> tuple[Path, Step]:
    """It is looked for beside the trace, since the two may have been moved."""
    diagnosis = diagnose(run.for_verdict())
    if diagnosis.verdict != "harmed" and diagnosis.capture is None:
        raise NandbgError(f"there is no step to replay: the verdict is {diagnosis.verdict}.")
    if diagnosis.capture is None:
        unknown = "Its tracer ran with capture=off, was an older one, or was killed first."
        raise NandbgError(f"this run saved no step. {diagnosis.tested or unknown}")
    folder = run.path.parent if isinstance(run.path, Path) else run.path.store.folder
    path = folder / Path(diagnosis.capture).name
    if not path.exists():
        host = (diagnosis.harm or {}).get("host")
        raise NandbgError(
            f"the step is not in {folder}. It was saved as {diagnosis.capture}, on {host}: copy it "
            "there, or pass it to `nandbg replay`."
        )
    step = step_at(path)
    step.origin = diagnosis.origin or step.origin  # that may lie in another process than this step
    return path, step
