"""The subcommands of `rl`, one in each module."""
