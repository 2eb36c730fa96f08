"""Imports the program once, and forks a run of it for each request. See forking.py."""

import gc
import json
import os
import runpy
import socket
import sys
import time
from importlib import import_module

from meshmq_node.cli import main


def import_the_broker():
    from meshmq_node.cli.nodes import serve

    with serve._without_packages(*serve._UNUSED_PACKAGES):
        for name in ("meshmq_node.base.logs", "meshmq_node.server.server"):
            import_module(name)


def answer_until_forked(carrier, is_for_nodes):
    """Serve requests from standard input. This returns only in a newly forked process."""
    if is_for_nodes:
        import_the_broker()
        from meshmq_node.tools.local.process import _dying_with_parent
    else:
        for name in ("hashlib", "http.client", "pathlib"):  # Most commands use these.
            import_module(name)
    gc.freeze()  # A collection would make each process copy every page.
    for line in sys.stdin:
        verb, *details = json.loads(line)
        if verb == "poll":
            pid, status = os.waitpid(*details, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        else:
            _, streams, _, _ = socket.recv_fds(carrier, 1, 3)
            arrange = _dying_with_parent() if is_for_nodes else None
            if not (answer := os.fork()):
                if arrange is not None:
                    arrange()
                return become(streams, *details)
            os.setpgid(answer, answer)  # Before anyone knows its id, and signals its group.
            for each in streams:
                os.close(each)
        print(json.dumps(answer), flush=True)
    sys.exit()


def become(streams, script, arguments, environment, folder):
    for standard, given in enumerate(streams):
        os.dup2(given, standard)
        os.close(given)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.argv[1:] = arguments
    return script


with socket.socket(fileno=int(sys.argv[1])) as carrier:
    script = answer_until_forked(carrier, is_for_nodes=sys.argv[2] == "nodes")
if script:
    runpy.run_path(script, run_name="__main__")
else:
    main()
