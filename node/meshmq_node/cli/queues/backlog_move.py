"""`meshmq queue move --all`, which moves a whole backlog in a series of requests."""

from functools import partial

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common.retrying import through_failover
from meshmq_node.cli.queues.shared_commands import QUEUE
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document
from meshmq_node.tools.progress import Progress

_INTERRUPTED = (
    "The move was interrupted, and each message is in one queue or the other. "
    "To move the rest, run the command again."
)


def move_all(api: Api, name: str, to: str, as_json: bool, *, dry_run: bool) -> None:
    path = f"{QUEUE.path(name)}/move"
    # The dry run's cursor fixes which messages move, however often a request is repeated.
    answer = api.request("POST", path, {"to": to, "dry_run": True})
    answer = answer if dry_run else _move(api, path, answer)
    messages = output.counted(answer["left" if dry_run else "moved"], "message")
    summary = f"{messages} from {QUEUE.label(name)} to {QUEUE.label(to)}."
    output.say_change(answer, f"{'Would move' if dry_run else 'Moved'} {summary}", as_json)
    _note_exceptions(name, answer)
    if (problem := answer["problem"]) is not None:
        left = f"{output.counted(answer['left'], 'message')} did not move."
        remedy = f"{problem['remedy']} Then run the command again.".lstrip()
        raise MeshMQError(Problem(problem["code"], f"{left} {problem['message']}", remedy))


def _move(api: Api, path: str, answer: Document) -> Document:
    total, moved, progress = answer["left"], 0, Progress()
    try:
        while answer["more"]:
            left, request = answer["left"], {"to": answer["to"], "cursor": answer["cursor"]}
            answer, was_repeated = through_failover(partial(api.request, "POST", path, request))
            # An answer that was lost took its count with it.
            gone = left - answer["left"] if was_repeated else 0
            moved += max(answer["moved"], gone)
            progress(f"Moved {moved:,} of {total:,}", total - answer["left"], total)
    except (KeyboardInterrupt, MeshMQError):
        output.note(_INTERRUPTED)
        raise
    return answer | {"moved": moved, "dry_run": False}


def _note_exceptions(name: str, answer: Document) -> None:
    is_outbox = kind_of(name) is QueueKind.OUTBOX
    if passed := answer["passed_over"]:
        why = "that only copy retained values" if is_outbox else "that consumers held"
        output.note(f"Left {output.counted(passed, 'message')} {why}.")
    if arrived := answer["arrived"]:
        output.note(f"Left {output.counted(arrived, 'message')} that arrived during the move.")
    if is_outbox and answer["moved"]:
        site = QueueKind.OUTBOX.short_name(name)
        output.note(f"Any that were on their way when a link broke may also be at site {site}.")
