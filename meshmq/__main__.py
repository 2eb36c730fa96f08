"""Makes `python -m meshmq` the same as the `meshmq` command."""

import os
import signal
import subprocess
import sys

if __name__ == "__main__":
    # -P keeps the current folder off the import path, where a node.py would hide the broker.
    command = [sys.executable, "-P", "-m", "meshmq_node.cli", *sys.argv[1:]]
    if sys.platform == "win32":  # There execv returns to the shell at once, and loses the status.
        signal.signal(signal.SIGINT, lambda *_: None)  # The command gets Ctrl-C too, and ends.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
