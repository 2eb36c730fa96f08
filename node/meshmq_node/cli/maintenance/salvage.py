"""The work of `meshmq standby salvage`: giving the live site what only an old folder has."""

import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from meshmq import envelope
from meshmq.envelope_bytes import size_of
from meshmq.errors import MeshMQError, Problem, error_for
from meshmq.units import format_time
from meshmq_node.cli.common.retrying import through_failover
from meshmq_node.cli.maintenance import offline
from meshmq_node.cluster.recovery import salvage as salvaging
from meshmq_node.statemachine.salvage.commands import LogSalvaged, Salvage
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document
from meshmq_node.tools.progress import Progress

_PATH = "/api/v1/standby/salvage"
_REQUEST_BYTES = 2**20
_COMMAND_BYTES = 250  # About what a command and a holder add to a request.
_HOLDER_BYTES = 60
_FULL_CODES = ("queue-full", "tenant-full", "outbox-full")
_PAUSE_S = 1.0
_ROWS_MAX = 50

Commands = list[Salvage | LogSalvaged]


def run(
    data: Path,
    url: str,
    new_tenants: tuple[str, ...],
    skip_entries: tuple[int, ...],
    *,
    wait_s: int,
    dry_run: bool,
    as_json: bool,
) -> None:
    api, progress = Api(url), Progress()
    damaged = "The folder is not salvaged. Use another old node's folder."
    with offline.file_errors_as_problems(damaged), offline.stopped_node(data) as disk:
        api.get(_PATH)  # Reading the folder may take long, so a wrong URL or password fails first.
        old = salvaging.examine(disk, progress, skip_entries)
        live = msgspec.convert(api.get(_PATH)["live"], salvaging.LiveSite, str_keys=True)
        salvager = salvaging.Salvager(old, live, progress, new_tenants)
        sender = _Sender(api, wait_s, is_dry_run=dry_run)
        if not dry_run:
            salvaging.fence(old, live)
        for commands in _requests(salvager.commands(), has_bodies=not dry_run):
            sender.send(commands)
        if not dry_run:
            salvaging.finish(old)
    report = {
        "site": live.site,
        "node": old.me.name,
        "generation": live.generation.number,
        "dry_run": dry_run,
        "salvaged": sender.stored,
        "already_there": sender.repeats + salvager.passed_over,
        "places": [
            {"tenant": tenant, "queue": name, "messages": count, "dead_letter_reason": why or None}
            for (tenant, name, why), count in sorted(sender.places.items())
        ],
        "lost_changes": [
            {"time": format_time(each.time_ms), "tenant": each.tenant or None}
            | {"user": each.user, "action": each.action}
            for each in salvager.lost_changes()
        ],
    }
    if as_json:
        output.say_json(report)
        return
    _say(report)
    if not dry_run:
        flag = " --standby" if old.me.must_return_as_standby else ""
        command = f"meshmq serve --data {shlex.quote(str(data))}{flag} --peer LIVE_NODE"
        output.say()
        output.say(f"Salvage the other old nodes too. This one can join the site with: {command}")


def _requests(commands: Iterable[Salvage | LogSalvaged], *, has_bodies: bool) -> Iterator[Commands]:
    waiting: Commands = []
    size = 0
    for each in commands:
        if isinstance(each, Salvage):
            if not has_bodies:
                heads = [packed[: envelope.body_start(packed)] for packed in each.envelopes]
                each = msgspec.structs.replace(each, envelopes=heads)
            size += _COMMAND_BYTES + len(each.holders) * _HOLDER_BYTES + size_of(each.envelopes)
        waiting.append(each)
        if size >= _REQUEST_BYTES:
            yield waiting
            waiting, size = [], 0
    if waiting:
        yield waiting


class _Sender:
    """Sends commands until the live site has taken them, and adds up what became of them."""

    def __init__(self, api: Api, wait_s: int, *, is_dry_run: bool) -> None:
        self.stored = self.repeats = 0
        self.places: Counter[tuple[str, str, str]] = Counter()
        self._api = api
        self._wait_s = wait_s
        self._path = _PATH + "?dry_run=true" * is_dry_run
        self._told: Problem | None = None

    def send(self, commands: Commands) -> None:
        """Raises MeshMQError."""
        give_up_at, counted = time.monotonic() + self._wait_s, 0
        while True:
            answer = self._post(commands)
            self.stored += answer["stored"]
            # When a command that was stopped midway is sent again, its start counts as repeats.
            self.repeats += answer["repeats"] - counted
            self.places.update({tuple(key): count for *key, count in answer["places"]})
            if answer["problem"] is None:
                return
            problem, done = Problem(**answer["problem"]), commands[: answer["done"]]
            whole = sum(len(each.envelopes) for each in done if isinstance(each, Salvage))
            commands, counted = commands[len(done) :], answer["stored"] + answer["repeats"] - whole
            if answer["stored"]:
                give_up_at = time.monotonic() + self._wait_s
            if problem.code not in _FULL_CODES or time.monotonic() >= give_up_at:
                raise self._stopped(problem)
            if problem != self._told:
                self._told = problem
                output.note(f"{problem.message} Waiting up to {self._wait_s} s for room.")
            time.sleep(_PAUSE_S / 10 if answer["stored"] else _PAUSE_S)

    def _post(self, commands: Commands) -> Document:
        document = {"commands": msgspec.to_builtins(commands)}
        return through_failover(lambda: self._api.request("POST", self._path, document))[0]

    def _stopped(self, problem: Problem) -> MeshMQError:
        message = f"Salvage stopped after {output.counted(self.stored, 'message')}."
        remedy = f"{problem.remedy} Then run it again, and it goes on from there."
        return error_for(Problem(problem.code, f"{message} {problem.message}", remedy.strip()))


def _say(report: Document) -> None:
    verb = "Would salvage" if report["dry_run"] else "Salvaged"
    output.say(
        f"{verb} {output.counted(report['salvaged'], 'message')} from node {report['node']} into "
        f"generation {report['generation']} of site {report['site']}."
    )
    if count := report["already_there"]:
        output.say(f"The site already had {count:,} more, by a resend or an earlier salvage.")
    places = sorted(report["places"], key=lambda each: not each["dead_letter_reason"])
    _say_rows(
        ("TENANT", "OWED TO", "MESSAGES", "NOTE"),
        [(each["tenant"], each["queue"], f"{each['messages']:,}", _note(each)) for each in places],
    )
    if changes := report["lost_changes"]:
        output.say()
        output.say("Only the old generation made these changes. Repeat any that are still wanted.")
        rows = [
            (each["time"], each["tenant"] or "", each["user"], each["action"]) for each in changes
        ]
        _say_rows(("TIME", "TENANT", "USER", "CHANGE"), rows)


def _note(place: Document) -> str:
    reason = place["dead_letter_reason"]
    return f"to #DEAD_MSG_QUEUE instead, as {reason}" if reason else ""


def _say_rows(heading: tuple[str, ...], rows: Sequence[Sequence[str]]) -> None:
    output.say_section(heading, rows[:_ROWS_MAX])
    if len(rows) > _ROWS_MAX:
        output.say(f"There are {len(rows) - _ROWS_MAX:,} more, which --json lists.")
