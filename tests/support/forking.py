"""Starts nodes and commands by forking a process that has done their imports, which cost the most.

Each is still a process of its own, which runs the program from `main` on. Nodes are forked with the
whole broker imported. Commands are forked with only those of our modules that every run imports
before `main`, so one that lacks an import still fails. `command_line.started`, the pages of the
manual, the demo, the drill and the benchmarks start their processes without forking.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

from meshmq_node.tools.local import process

PROGRAM = (sys.executable, "-P", "-m", "meshmq_node.cli")
# Its patches take effect even after the broker has been imported.
FAULTY_DISK = (sys.executable, "-P", str(Path(__file__).with_name("faulty_disk.py")))


class ForkServer:
    """The process that is forked. It starts when it is first needed."""

    def __init__(self, kind):
        self._kind = kind
        self._variables = None  # Those of the process, while forking is in use.
        self._process = None
        self._carrier = None  # A socket, which takes it the standard streams for each fork.
        self._asking = threading.Lock()

    def __enter__(self):
        self._variables = process.own_environment()

    def __exit__(self, *_):
        if self._process is not None:
            self._process.communicate()
            self._carrier.close()
        self._variables = self._process = None

    def suits(self, environment):
        """A fork is too late for the variables that Python or a library reads as it starts."""
        is_in_use = self._variables is not None
        return is_in_use and _read_at_start(environment) == _read_at_start(self._variables)

    def fork(self, arguments, environment, streams, *, folder=".", script=None):
        folder = os.path.abspath(folder)
        pid = self.ask("start", script, arguments, environment, folder, streams=streams)
        return Forked(self, pid)

    def ask(self, *request, streams=()):
        with self._asking:
            if self._process is None:
                self._start()
            if streams:
                socket.send_fds(self._carrier, [b"."], [each.fileno() for each in streams])
            self._process.stdin.write(json.dumps(request, default=os.fsdecode).encode() + b"\n")
            self._process.stdin.flush()
            answer = self._process.stdout.readline()
        assert answer, f"the process from which {self._kind} are forked has ended"
        return json.loads(answer)

    def _start(self):
        self._carrier, other_end = socket.socketpair()
        script = Path(__file__).with_name("fork_server.py")
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(other_end.fileno()), self._kind],
                env=self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[other_end.fileno()],
                start_new_session=True,
            )


class Forked:
    """A forked process, with as much of Popen's interface as a LocalNode uses."""

    def __init__(self, server, pid):
        self.pid, self.returncode = pid, None
        self._server = server

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask("poll", self.pid)
        return self.returncode


def _read_at_start(environment):
    prefixes = "PYTHON", "LANG", "LC_", "LD_", "SSL_", "AIOHTTP_"
    return {name: text for name, text in environment.items() if name.startswith(prefixes)}


commands = ForkServer("commands")


@contextlib.contextmanager
def forked_processes():
    """A node with a command of its own, or with variables for Python itself, starts as usual."""
    nodes, usual_spawn = ForkServer("nodes"), process.spawn

    def spawn(arguments, environment, log_path):
        for program, script in (PROGRAM, None), (FAULTY_DISK, FAULTY_DISK[-1]):
            if tuple(arguments[: len(program)]) == program and nodes.suits(environment):
                with open(os.devnull) as nothing, log_path.open("ab") as log:
                    streams = nothing, log, log
                    return nodes.fork(
                        arguments[len(program) :], environment, streams, script=script
                    )
        return usual_spawn(arguments, environment, log_path)

    with nodes, commands, mock.patch.object(process, "spawn", spawn):
        yield
