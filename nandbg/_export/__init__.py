"""Writing a run in formats that other tools read."""
