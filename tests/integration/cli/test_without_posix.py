"""The client commands, in a Python that has been stripped of what Windows lacks."""

import signal
import sys

import pytest

from meshmq_node.cli.program import COMMANDS
from tests.support.admin import put_queue, queue_reaches
from tests.support.command_line import ended, line_with, run, started

pytestmark = pytest.mark.asyncio(loop_scope="module")

STRIPPED = """
import asyncio, select, signal, sys
def unsupported(*_): raise NotImplementedError
asyncio.SelectorEventLoop.add_signal_handler = unsupported
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "pwd", "grp"]))
del select.poll, select.PIPE_BUF
del signal.SIGHUP, signal.SIGPIPE, signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT
from meshmq_node.cli import main
main()
"""
PROGRAM = sys.executable, "-P", "-c", STRIPPED


async def test_help_loads_every_command():
    listed = (await run("--help", program=PROGRAM)).text.split()
    assert set(COMMANDS) <= set(listed)


async def test_messages_are_published_and_consumed_and_ctrl_c_ends_it(us, name):
    options = {"program": PROGRAM, "environment": {"MESHMQ_URL": us.url}}
    await put_queue(us, name, name)
    assert (await run("publish", name, given="Zürich".encode(), **options)).status == 0
    async with started("consume", name, **options) as process:
        assert await line_with(process.stdout, name) == f"{name}\tZürich\n"
        await queue_reaches(us, name, depth=0)
        process.send_signal(signal.SIGINT)
        assert await ended(process) == (130, b"", f"Bound to queue {name!r}.\n")


@pytest.mark.parametrize("command", ["serve", "demo", "drill", "verify", "restore a.backup"])
async def test_what_needs_a_node_says_so(command, tmp_path):
    (tmp_path / "a.backup").touch()
    refused = await run(*command.split(), program=PROGRAM, cwd=tmp_path)
    assert "needs Linux or macOS" in refused.error
