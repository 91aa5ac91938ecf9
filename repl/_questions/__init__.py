"""The questions that follow `why`. Each takes more than one query to answer."""
