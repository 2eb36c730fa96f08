"""Follows a page of the manual as a reader does, in pseudo-terminals, and checks what it shows.

A page is read by these rules:

- An `sh` block is typed into the terminal that the text before it named last, as "terminal 3".
  After a heading, that is terminal 2.
- A `text` block is what that terminal prints next. `...` stands for any text in a line, or, on a
  line of its own, for any lines. Ids, times and the widths of columns may differ.
- A `python` block is saved under the last name that the text gave, as "save this as `worker.py`".
- "Press Ctrl-C in terminal 3" and "press Enter in terminal 3" are done.

Commands are changed in two ways only: each default port becomes a free one, and an id that the
page showed becomes the id that was really printed in its place.
"""

import asyncio
import contextlib
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from meshmq_node.tools.local.ports import Ports
from tests.support.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs"

_NATIVE_PORT, _PEER_PORT, _HTTP_PORT, _WEBHOOK_PORT = 5550, 5551, 8080, 9000
_PORT_BY_VARIABLE = {
    "MESHMQ_PORT": _NATIVE_PORT,
    "MESHMQ_PEER_PORT": _PEER_PORT,
    "MESHMQ_HTTP_PORT": _HTTP_PORT,
    "MESHMQ_MQTT_PORT": 1883,
    "MESHMQ_AMQP_PORT": 5672,
}
_NATIVE_COMMAND = re.compile(r"meshmq (publish|subscribe|consume|request)\b")
# These change nothing, so they are repeated until the site has reached the state that is shown.
_READ_ONLY_COMMAND = re.compile(r"meshmq (trace|queue list|queue browse)\b.*\n")

_ID = r"[0-9a-f]{16}-\d+-\d+"
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+Z"
_AGE = r"\b(?:\d+(?:ms|m|s))+\b"
_PART_OF_PAGE = re.compile(
    r"""^```(?P<language>\w+)\n(?P<block>.*?)^```$
    | ^(?P<heading>\#+)\s
    | (?:press\s(?P<key>Ctrl-C|Enter)\sin\s)?terminal\s(?P<terminal>\d)
    | save\sthis\sas\s`(?P<file>[^`]+)`
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL | re.IGNORECASE,
)


@dataclass
class Step:
    kind: str  # "sh", "text", "python", "Ctrl-C" or "Enter".
    terminal: int
    text: str = ""
    file: str = ""


def sections_of(page: str) -> dict[str, str]:
    """Return the text under each `##` heading. The heading of the introduction is ""."""
    parts = re.split(r"^(?=## )", (DOCS / page).read_text("utf-8"), flags=re.MULTILINE)
    return {"": parts[0]} | {part.partition("\n")[0][3:]: part for part in parts[1:]}


def steps_of(text: str) -> list[Step]:
    steps, terminal, file = [], 2, ""
    for part in _PART_OF_PAGE.finditer(text):
        terminal = 2 if part["heading"] else int(part["terminal"] or terminal)
        file = part["file"] or file
        if part["key"]:
            steps.append(Step(part["key"], terminal))
        elif part["language"]:
            steps.append(Step(part["language"], terminal, part["block"], file))
    return steps


def pattern_for(shown: str) -> str:
    """Return a regular expression for the output that a `text` block shows. It captures ids."""
    varying = {_ID: f"({_ID})", _TIME: _TIME, _AGE: _AGE, r" ?\.\.\. ?": ".*", " +": " +"}

    def translate(piece: str) -> str:
        matches = (new for old, new in varying.items() if re.fullmatch(old, piece))
        return next(matches, re.escape(piece))

    lines = [
        r"(?:.*\n)*?"
        if line == "..."
        else "".join(map(translate, re.split(f"({'|'.join(varying)})", line))) + r" *(?:\n|\Z)"
        for line in shown.splitlines()
    ]
    return "".join(lines)


def _heed_ctrl_c() -> None:
    """A test run in a shell's background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Program:
    """The commands of one `sh` block, running in a pseudo-terminal of their own."""

    def __init__(self, script: str, process: asyncio.subprocess.Process, screen: int) -> None:
        self.script = script
        self.process = process
        self.checked = 0  # How much of the output the page's `text` blocks have matched.
        self._screen = screen
        self._output = b""
        os.set_blocking(screen, False)
        asyncio.get_running_loop().add_reader(screen, self._read)

    @classmethod
    async def start(cls, script: str, folder: Path, environment: dict[str, str]) -> "Program":
        screen, device = os.openpty()
        try:
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
            process = await asyncio.create_subprocess_exec(
                *("bash", "-ec", script),
                cwd=folder,
                env=environment,
                process_group=0,
                preexec_fn=_heed_ctrl_c,
                **streams,
            )
        finally:
            os.close(device)
        return cls(script, process, screen)

    @property
    def output(self) -> str:
        self._read()
        return self._output.decode(errors="replace").replace("\r", "")

    def skip_rest_of_line(self) -> None:
        """A `text` block may have matched its last line before the end of that line arrived."""
        if self.checked and (end := self.output.find("\n", self.checked - 1)) >= 0:
            self.checked = end + 1

    def press_enter(self) -> None:
        os.write(self._screen, b"\n")

    async def stop(self, signal_number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal_number)
        await self.process.wait()

    async def close(self) -> None:
        await self.stop(signal.SIGKILL)
        asyncio.get_running_loop().remove_reader(self._screen)
        os.close(self._screen)

    def _read(self) -> None:
        try:
            while chunk := os.read(self._screen, 65_536):
                self._output += chunk
        except BlockingIOError:
            return
        except OSError:  # Linux reports the end of a terminal's output as an error.
            pass
        asyncio.get_running_loop().remove_reader(self._screen)


class Reader:
    """Someone who follows a page in one folder. No program outlives the `async with` block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cleanup = contextlib.AsyncExitStack()
        ports = self._cleanup.enter_context(contextlib.closing(Ports()))
        self._ports = {port: ports.claim() for port in (*_PORT_BY_VARIABLE.values(), _WEBHOOK_PORT)}
        self._real_ids: dict[str, str] = {}
        self._programs: dict[int, Program] = {}
        self._environment = {
            **{name: text for name, text in os.environ.items() if not name.startswith("MESHMQ_")},
            **{name: str(self._ports[port]) for name, port in _PORT_BY_VARIABLE.items()},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "NO_COLOR": "1",
        }

    async def __aenter__(self) -> "Reader":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    @property
    def busy_terminals(self) -> list[int]:
        return [n for n, program in self._programs.items() if program.process.returncode is None]

    async def follow(self, text: str) -> None:
        steps = steps_of(text)
        assert steps, "the text has nothing to follow"
        for index, step in enumerate(steps):
            if step.kind == "python":
                (self._folder / step.file).write_text(self._moved_program(step.text))
            elif step.kind == "sh":
                later = [each for each in steps[index + 1 :] if each.terminal == step.terminal]
                await self._type(step, later)
            elif step.kind == "text":
                await self._expect(step)
            else:
                await self._press(step)

    async def _type(self, step: Step, later: list[Step]) -> None:
        """Run a block to its end, unless it is a node that stays up, or is sent a key later."""
        assert step.terminal not in self.busy_terminals, f"{step} is typed into a busy terminal"
        program = await self._start(step.terminal, self._moved_script(step.text))
        next_action = next((each.kind for each in later if each.kind != "text"), "")
        shows_error = bool(later) and later[0].text.removeprefix("...\n").startswith("meshmq: ")
        is_node = step.text.startswith("meshmq serve") and not shows_error
        if next_action in ("Ctrl-C", "Enter") or is_node:
            return
        status = await program.process.wait()
        assert status == int(shows_error), f"{step.text}ended with {status}:\n{program.output}"

    async def _start(self, terminal: int, script: str) -> Program:
        program = await Program.start(script, self._folder, self._environment)
        self._cleanup.push_async_callback(program.close)
        self._programs[terminal] = program
        return program

    async def _press(self, step: Step) -> None:
        program = self._programs[step.terminal]
        assert step.terminal in self.busy_terminals, f"it has ended already:\n{program.output}"
        if step.kind == "Enter":
            program.checked = len(program.output) + 1  # The terminal echoes the new line.
            program.press_enter()
        else:
            await program.stop(signal.SIGINT)

    async def _expect(self, step: Step) -> None:
        pattern = re.compile(pattern_for(self._with_free_ports(step.text)))
        shown_ids = re.findall(_ID, step.text)
        is_running = step.terminal in self.busy_terminals

        async def compare() -> bool:
            program = self._programs[step.terminal]
            has_ended = program.process.returncode is not None
            program.skip_rest_of_line()
            printed = program.output[program.checked :]
            found = pattern.match(printed) if is_running else pattern.fullmatch(printed)
            failure = f"{program.script}\nThe page shows:\n{step.text}\nIt printed:\n{printed}"
            if not found and can_repeat:
                await (await self._start(step.terminal, program.script)).process.wait()
            elif not found and has_ended:
                pytest.fail(failure)  # Unlike a failed assertion, this is not tried again.
            assert found, failure
            program.checked += found.end()
            self._real_ids |= zip(shown_ids, found.groups(), strict=True)
            return True

        script = self._programs[step.terminal].script
        can_repeat = script.count("\n") == 1 and _READ_ONLY_COMMAND.search(script)
        await eventually(compare)

    def _with_free_ports(self, text: str) -> str:
        usual = "|".join(map(str, self._ports))
        return re.sub(rf"(?<![\w-])({usual})\b", lambda port: str(self._ports[int(port[0])]), text)

    def _moved_program(self, text: str) -> str:
        return self._with_free_ports(re.sub(r"meshmq://[\d.]+", rf"\g<0>:{_NATIVE_PORT}", text))

    def _moved_script(self, script: str) -> str:
        """Write out each port that the page leaves to its default, and then move them all."""
        lines = []
        for line in script.splitlines(keepends=True):
            port = _NATIVE_PORT if _NATIVE_COMMAND.match(line) else _HTTP_PORT
            line = _with_port(line, r"--url \S+", port)
            line = _with_port(line, r"(--peer|link add \w+) \S+", _PEER_PORT)
            lines.append(f"MESHMQ_URL=127.0.0.1:{port} {line}")
        moved = self._with_free_ports("".join(lines))
        return re.sub(_ID, lambda shown: self._real_ids[shown[0]], moved)


def _with_port(line: str, argument: str, port: int) -> str:
    """Add the port to each address in the arguments that match the pattern."""
    return re.sub(argument, lambda found: re.sub(r"127[\d.]+", rf"\g<0>:{port}", found[0]), line)
