"""The releases of torch that have been tested. docs/platforms.md has the results."""

import torch

Release = tuple[int, ...]

INSTALLED: Release = tuple(map(int, torch.__version__.split(".")[:2]))
NEWEST_TESTED: Release = (2, 16)
# By probe. Before these, Dynamo compiles the tracer's own code, or compiles anew on every call.
COMPILE_FLOORS: dict[str, Release] = {"native": (2, 8), "python": (2, 10)}


def as_text(release: Release) -> str:
    return ".".join(map(str, release))
