"""The slow path, shared by the probes: which births each non-finite element descends from."""
