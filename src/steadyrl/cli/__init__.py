"""The `steadyrl` command. Each subcommand imports its dependencies only when it runs."""

from steadyrl.cli.entry_point import main

__all__ = ["main"]
