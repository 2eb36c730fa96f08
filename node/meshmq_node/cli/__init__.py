"""The command line."""

from meshmq_node.cli.program import main

__all__ = ["main"]
