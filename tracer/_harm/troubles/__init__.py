"""Runs that are ruined without a NaN. A false alarm costs more here than a miss."""
