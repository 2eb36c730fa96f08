"""Imports the broker once, and forks a node for each request. See forking.py."""

import gc
import json
import os
import sys
from importlib import import_module

from meshmq_node.cli import main
from meshmq_node.cli.nodes import serve


def answer_until_forked():
    """Serve requests from standard input. This returns only in a newly forked node."""
    from meshmq_node.tools.local.process import _dying_with_parent

    for line in sys.stdin:
        verb, *details = json.loads(line)
        if verb == "poll":
            pid, status = os.waitpid(*details, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        else:
            arrange = _dying_with_parent()
            if not (answer := os.fork()):
                if arrange is not None:
                    arrange()
                return become_node(*details)
            os.setpgid(answer, answer)  # Before anyone knows its id, and signals its group.
        print(json.dumps(answer), flush=True)
    sys.exit()


def become_node(arguments, environment, log_path, folder):
    with open(os.devnull) as nothing, open(log_path, "ab") as log:
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments


with serve._without_packages(*serve._UNUSED_PACKAGES):
    for name in ("meshmq_node.base.logs", "meshmq_node.server.server"):
        import_module(name)
gc.freeze()  # A collection would make each node copy every page.
answer_until_forked()
main()
