"""A flight recorder for PyTorch training that says where a NaN came from.

The public names are those in `__all__` here and in `tracer`. Everything else is private.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nandbg.tracer import install

__version__ = "0.1.0"
__all__ = ["__version__", "install"]


def __getattr__(name: str) -> object:
    # Lazy, so that reading a trace loads no part of the tracer.
    if name == "install":
        from nandbg.tracer import install

        return install
    raise AttributeError(f"module 'nandbg' has no attribute {name!r}")
