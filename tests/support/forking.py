"""Starts nodes by forking a process that has imported the broker, which is most of a start's cost.

Each node is still a process of its own, which runs `meshmq serve` from `main` on. The tests of that
command, the demo, the drill and the benchmarks start their nodes without forking.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

from meshmq_node.tools.local import process

_USUAL = [sys.executable, "-P", "-m", "meshmq_node.cli"]


class ForkServer:
    """The process that is forked. It starts when it is first needed."""

    def __init__(self):
        self._process = None
        self._asking = threading.Lock()

    def ask(self, *request):
        with self._asking:
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("fork_server.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            answer = self._process.stdout.readline()
        assert answer, "the process from which nodes are forked has ended"
        return json.loads(answer)

    def close(self):
        if self._process is not None:
            self._process.communicate()


class Forked:
    """A forked node, with as much of Popen's interface as a LocalNode uses."""

    def __init__(self, server, *request):
        self.pid, self.returncode = server.ask("start", *request), None
        self._server = server

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask("poll", self.pid)
        return self.returncode


@contextlib.contextmanager
def forked_nodes():
    """A node with a command of its own, or with variables for Python itself, starts as usual."""
    server, usual_spawn = ForkServer(), process.spawn

    def spawn(arguments, environment, log_path):
        changed = {name for name, text in environment.items() if os.environ.get(name) != text}
        if arguments[: len(_USUAL)] != _USUAL or any(not n.startswith("MESHMQ_") for n in changed):
            return usual_spawn(arguments, environment, log_path)
        log_path.touch()
        return Forked(server, arguments[len(_USUAL) :], environment, str(log_path), os.getcwd())

    with contextlib.closing(server), mock.patch.object(process, "spawn", spawn):
        yield
