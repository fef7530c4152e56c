"""The `bdh` command. Each subcommand is a function with its flags above it, and imports only what it needs."""

from bdh.cli import machine, models, training  # noqa: F401  (they register the commands)
from bdh.cli.parser import main

__all__ = ["main"]
