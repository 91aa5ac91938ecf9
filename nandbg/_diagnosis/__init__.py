"""From a trace's SQL interface to one `Diagnosis`. Nothing here imports torch or duckdb."""
