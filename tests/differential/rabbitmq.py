"""Runs a real RabbitMQ on free ports of loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from meshmq_node.tools.local import Ports
from tests.support.paths import ROOT

_START_S_MAX = 150.0


@contextlib.contextmanager
def running_rabbitmq():
    """Yield its URL. It is looked for in RABBITMQ_PREFIX, or else where `make rabbitmq` puts it."""
    prefix = Path(os.environ.get("RABBITMQ_PREFIX") or ROOT / "build" / "rabbitmq").absolute()
    assert (prefix / "lib/rabbitmq/sbin/rabbitmq-server").exists(), (
        f"RabbitMQ is not in {prefix}. Run `make rabbitmq`, or set RABBITMQ_PREFIX."
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rabbitmq-")))
        claims = stack.enter_context(contextlib.closing(Ports()))
        ports = {each: claims.claim() for each in ("AMQP", "MQTT", "DIST", "EPMD")}
        environment = os.environ | {f"PEER_{name}_PORT": str(each) for name, each in ports.items()}
        # With one scheduler, its processes take turns, so none falls far behind the others.
        environment |= {
            "RABBITMQ_PREFIX": str(prefix),
            "PEER_DATA": str(folder),
            "ERL_FLAGS": "+S 1",
        }
        for program, port in (("epmd", ports["EPMD"]), ("rabbitmq", ports["AMQP"])):
            _start(stack, program, port, environment, folder / f"{program}.out")
        yield f"amqp://guest:guest@127.0.0.1:{ports['AMQP']}"


def _start(stack, program, port, environment, log):
    with log.open("wb") as file:
        process = subprocess.Popen(
            [ROOT / "benchmarks" / "peer-broker", program],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    stack.callback(_kill_group, process)
    deadline = time.monotonic() + _START_S_MAX
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.1)
    raise AssertionError(f"{program} did not start: {log.read_text(errors='replace')[-1000:]}")


def _kill_group(process):
    """RabbitMQ's script runs the Erlang VM as its child."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
