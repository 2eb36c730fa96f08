"""Makes `python -m meshmq` the same as the `meshmq` command."""

import os
import sys

if __name__ == "__main__":
    # -P keeps the current folder off the import path, where a node.py would hide the broker.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "node.cli", *sys.argv[1:]])
