"""A folder for PYTHONPATH: its `sitecustomize` starts the tracer in a run's processes."""
