"""The `tierkv` command, one file a subcommand. Private: the flags are the interface."""
