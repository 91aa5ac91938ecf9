"""Asking a replayed step what lay behind its trouble: which values, which sample, which fix."""
