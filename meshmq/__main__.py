"""Makes `python -m meshmq` the same as the `meshmq` command."""

import os
import signal
import subprocess
import sys

if __name__ == "__main__":
    # -P keeps the current folder off the import path, so that a user's file there cannot take the
    # place of a module that the broker imports.
    command = [sys.executable, "-P", "-m", "meshmq_node.cli", *sys.argv[1:]]
    # On Windows, execv returns to the shell at once, and loses the exit status.
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The command gets Ctrl-C too, and ends.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
