"""The command line."""

from node.cli.program import main

__all__ = ["main"]
