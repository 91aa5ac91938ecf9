"""Working with the daemons of other hosts that share the store."""
