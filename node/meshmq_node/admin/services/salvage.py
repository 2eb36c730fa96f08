"""The live site's side of `meshmq standby salvage`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from meshmq.envelope_bytes import size_of
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq_mesh import remote_checks
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.costs import ENTRY_BYTES
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.effects import Result, Salvaged
from meshmq_node.statemachine.salvage import apply_commands
from meshmq_node.statemachine.salvage.commands import COPIES_MAX, LogSalvaged, Salvage
from meshmq_node.transport import waiting

BODY_BYTES_MAX = 48 * 2**20  # Room for the largest message, in base64.

_COMMANDS_PER_TURN = 32
_HOLDERS_BYTES_MAX = 16 * 2**20  # Twice what the most queues that a message can reach may take.

_FIRST_GENERATION = Problem(
    "nothing-to-salvage",
    "The site is in its first generation, so no old node has anything for it. Nothing was changed.",
)


class Shipment(msgspec.Struct, forbid_unknown_fields=True):
    commands: list[Salvage | LogSalvaged]


class SalvageManagement:
    def __init__(self, management: Management, gateway: Gateway, batcher: Batcher) -> None:
        self._management = management
        self._gateway = gateway
        self._batcher = batcher

    async def describe(self) -> Document:
        # Only this request needs the code that reads folders, so a node starts without it.
        from meshmq_node.cluster.recovery.salvage import describe

        await self._management.catch_up()
        status = self._management.status
        return {"live": msgspec.to_builtins(describe(status.state, status.me.site))}

    async def take(self, body: bytes, *, is_dry_run: bool) -> Document:
        """Apply the commands in order. The answer counts those before the first problem."""
        commands = await _parse(body)
        await waiting.room_in_log(self._gateway)
        status = self._management.status
        if not status.state.generations:
            raise MeshMQError(_FIRST_GENERATION)
        if status.full_disk is not None and not is_dry_run:
            raise MeshMQError(problems.disk_full(status.full_disk))
        results = await (self._forecast if is_dry_run else self._commit)(commands)
        return _summary(commands, results) | {"dry_run": is_dry_run}

    async def _forecast(self, commands: list[Salvage | LogSalvaged]) -> Sequence[Result]:
        results: list[Result] = []
        for at, each in enumerate(commands, 1):
            state = self._management.status.state
            results.append(apply_commands.forecast(state, each) if isinstance(each, Salvage) else 0)
            if not at % _COMMANDS_PER_TURN:
                await asyncio.sleep(0)
        return results

    async def _commit(self, commands: list[Salvage | LogSalvaged]) -> Sequence[Result]:
        """They need no guard: a late one stores only what is still owed."""
        results: list[Result] = []
        source: ClientKey = SITE[0], "salvage"
        for at, each in enumerate(commands, 1):
            if self._batcher.is_full(source) or not at % _COMMANDS_PER_TURN:
                self._gateway.wake()
                await asyncio.sleep(0)
                await self._wait(partial(self._has_room, source))
            self._batcher.submit(each, results.append, _cost_ns(each), source=source)
        self._gateway.wake()
        await self._wait(lambda: len(results) == len(commands))
        return results

    def _has_room(self, source: ClientKey) -> bool:
        return not self._batcher.is_full(source)

    @staticmethod
    async def _wait(condition: Callable[[], bool]) -> None:
        if not await waiting.until(condition, waiting.ANSWER_S_MAX):
            raise MeshMQError(waiting.unanswered())


async def _parse(body: bytes) -> list[Salvage | LogSalvaged]:
    """Check all that could stop the state machine or a consumer. Raises InvalidInput."""
    try:
        commands = msgspec.json.decode(body, type=Shipment).commands
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f"The body is not what salvage sends: {error}. Nothing was changed."
        raise invalid("body", message, "Use `meshmq standby salvage`, of this release.") from None
    for at, each in enumerate(commands, 1):
        if isinstance(each, Salvage):
            remote_checks.check_run(each.stamp, each.envelopes)
            count = len(each.envelopes)
            is_big = size_of(each.envelopes) > ENTRY_BYTES or count * len(each.holders) > COPIES_MAX
            is_wide = len(msgspec.msgpack.encode(each.holders)) > _HOLDERS_BYTES_MAX
            if each.large or not each.stamp.index or (count > 1 and is_big) or is_wide:
                message = "A command does not fit a log entry, or has no id. Nothing was changed."
                raise invalid("body", message)
        if not at % _COMMANDS_PER_TURN:
            await asyncio.sleep(0)
    return commands


def _cost_ns(command: Salvage | LogSalvaged) -> int:
    if isinstance(command, LogSalvaged):
        return 0
    each_ns = work.RUN_NS + work.DISPATCH_NS + len(command.envelopes) * work.COPY_NS
    return 4 * work.COMMAND_NS + len(command.holders) * each_ns


def _summary(commands: list[Salvage | LogSalvaged], results: Sequence[Result]) -> Document:
    places: Counter[tuple[str, str, str]] = Counter()
    done = stored = repeats = 0
    problem: Problem | None = None
    for command, result in zip(commands, results, strict=True):
        if isinstance(command, Salvage) and isinstance(result, Salvaged):
            stored, repeats, problem = (
                stored + result.stored,
                repeats + result.repeats,
                result.problem,
            )
            places.update({(command.tenant, *key): count for key, count in result.places.items()})
        elif isinstance(result, Problem):
            problem = result
        if problem is not None:
            break
        done += 1
    return {
        "done": done,
        "stored": stored,
        "repeats": repeats,
        "places": [[*key, count] for key, count in places.items()],
        "problem": problem and msgspec.structs.asdict(problems.left_in_place(problem)),
    }
