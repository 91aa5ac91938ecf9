"""The `nandbg` command: a file for each subcommand."""
