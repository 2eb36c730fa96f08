"""The `meshmq` command line. Start at program.py, which lists every command.

Each subfolder holds the commands of one subject in `meshmq --help`. `common/` holds the helpers.
"""

from meshmq_node.cli.program import main

__all__ = ["main"]
