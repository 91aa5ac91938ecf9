"""What older releases of torch offer for a device only under another name."""

import contextlib
from collections.abc import Iterator

import torch


def peak_bytes_on(device: torch.device) -> int:
    if hasattr(torch.accelerator, "max_memory_allocated"):
        return torch.accelerator.max_memory_allocated(device)
    return int(torch.get_device_module(device).max_memory_allocated(device))


def on_stream(stream: torch.Stream) -> contextlib.AbstractContextManager[object]:
    return stream if hasattr(stream, "__enter__") else _entered(stream)


@contextlib.contextmanager
def _entered(stream: torch.Stream) -> Iterator[None]:
    """Setting a stream also makes its device the current one."""
    accelerator = torch.accelerator
    here, there = accelerator.current_stream(), accelerator.current_stream(stream.device)
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        accelerator.set_stream(there)
        accelerator.set_stream(here)
