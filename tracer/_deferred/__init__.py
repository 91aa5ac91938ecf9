"""Tensors on an accelerator: statistics are queued there, and read back once in a step."""
