"""`meshmq replay`, which starts, shows and cancels a queue's replay."""

import time

import click

from meshmq import units
from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common import prompts, quantities
from meshmq_node.cli.queues import queue_tables
from meshmq_node.cli.queues.shared_commands import ENDPOINT, QUEUE, Collection
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import TRANSIENT_CODES, Api, Document

_POLL_S = 0.2
_NOTE_INTERVAL_S = 1.0
_OUTAGE_S_MAX = 30.0

_kind_option = click.option(
    "--endpoint",
    "kind",
    is_flag=True,
    callback=lambda context, option, is_endpoint: ENDPOINT if is_endpoint else QUEUE,
    help="NAME is a topic endpoint.",
)
_wait_option = click.option(
    "--wait", is_flag=True, help="Show progress until consumers have taken every replayed message."
)


@click.group(
    epilog=output.examples(
        "meshmq replay-log set --max-bytes 400MB",
        "meshmq replay start orders --from '2026-03-01 14:30' --wait",
    )
)
def replay() -> None:
    """Put logged messages into a queue again."""


@replay.command(
    epilog=output.examples(
        "meshmq replay start orders --dry-run",
        "meshmq replay start orders --from 2026-03-01 --until 2026-03-02 --keep-existing",
        "meshmq replay start orders --after 5e0c9a1b7d3f2468-12-0 --yes --wait",
    )
)
@click.argument("name")
@click.option(
    "--from", "from_ms", type=quantities.TIME, help="Start at this time. No zone is local."
)
@click.option("--after", "after_id", metavar="ID", help="Start after this message.")
@click.option(
    "--until", "until_ms", type=quantities.TIME, help="Replay nothing from after this time."
)
@click.option("--keep-existing", is_flag=True, help="Do not empty the queue first.")
@click.option("--dry-run", is_flag=True, help="Count, and change nothing.")
@_wait_option
@_kind_option
@prompts.yes_option
@target.http_url_option
@output.json_option
def start(
    name: str,
    from_ms: int | None,
    after_id: str | None,
    until_ms: int | None,
    keep_existing: bool,
    dry_run: bool,
    wait: bool,
    kind: Collection,
    yes: bool,
    url: str,
    as_json: bool,
) -> None:
    """Empty a queue, after asking, and refill it from the replay log.

    It gets the logged messages that match its subscriptions, and then live ones. Without --from or
    --after, it starts at the oldest. What it held and does not get back is dead-lettered.
    """
    if from_ms is not None and after_id is not None:
        raise click.UsageError("Choose one of --from and --after.")
    api, path = Api(url), kind.path(name)
    request = request_of(from_ms, after_id, until_ms, keep_existing)
    if dry_run:
        counts = api.request("POST", f"{path}/replay", request | {"dry_run": True})
        output.say_change(
            counts, f"{_forecast(counts, kind.label(name))}.{_left_out(counts)}", as_json
        )
        return
    agreed = None
    if not (yes or keep_existing):
        counts = api.request("POST", f"{path}/replay", request | {"dry_run": True})
        consequence = f"{_forecast(counts, kind.label(name))}.{_left_out(counts)}"
        prompts.confirm(consequence.removesuffix("."), "Go ahead?")
        agreed = counts["deleted_messages"]
    queue = prompts.send_destructive(api, "POST", f"{path}/replay", agreed, request)
    deleted = output.counted(queue["deleted_messages"], "message")
    summary = f"Started a replay into {kind.label(name)}, and deleted {deleted} from it."
    summary += _left_out(queue)
    if wait:
        output.note(summary)
        _print_status(queue | _wait_for_end(api, path, queue), kind.label(name), as_json)
    else:
        output.say_change(queue, summary, as_json)


def request_of(
    from_ms: int | None, after_id: str | None, until_ms: int | None, keep_existing: bool
) -> Document:
    times = {"from_time": from_ms, "until_time": until_ms}
    request: Document = {key: units.format_time(ms) for key, ms in times.items() if ms is not None}
    if after_id is not None:
        request["after_id"] = after_id
    return request | {"keep_existing": keep_existing}


def _forecast(counts: Document, label: str) -> str:
    deleted = output.counted(counts["deleted_messages"], "message")
    return f"This would delete {deleted} from {label}, and replay {counts['messages']:,}"


def _left_out(answer: Document) -> str:
    """Return a sentence about the messages that the replay does not bring back, if any."""
    if count := answer.get("dead_lettered_messages"):
        return f" The dead-letter queue gets {output.counted(count, 'message')}."
    if count := answer.get("discarded_messages"):
        return f" With no dead-letter queue, that loses {output.counted(count, 'message')}."
    if count is None and "discarded_messages" in answer:
        return " `meshmq replay status` will count those that it does not bring back."
    return ""


@replay.command(epilog=output.examples("meshmq replay status orders --wait"))
@click.argument("name")
@_wait_option
@_kind_option
@target.http_url_option
@output.json_option
def status(name: str, wait: bool, kind: Collection, url: str, as_json: bool) -> None:
    """Show how far a queue's replay is. The status is 1 if it failed."""
    api, path = Api(url), kind.path(name)
    queue = api.get(path)
    _print_status(_wait_for_end(api, path, queue) if wait else queue, kind.label(name), as_json)


@replay.command(epilog=output.examples("meshmq replay cancel orders"))
@click.argument("name")
@_kind_option
@prompts.yes_option
@target.http_url_option
@output.json_option
def cancel(name: str, kind: Collection, yes: bool, url: str, as_json: bool) -> None:
    """Stop a replay, after asking, and delete what it has not yet delivered.

    What the queue held before the replay, and nobody has consumed, is dead-lettered.
    """
    api, path = Api(url), kind.path(name)
    if not yes and _is_under_way(queue := api.get(path)):
        remaining = output.counted(queue["replay"]["remaining"], "replayed message")
        consequence = f"{kind.title(name)} holds {remaining}"
        prompts.confirm(consequence, "Stop the replay, and delete those not yet delivered?")
    document = api.request("DELETE", f"{path}/replay")
    summary = f"Cancelled the replay into {kind.label(name)}.{_left_out(document)}"
    output.say_change(document, summary, as_json)


def _is_under_way(queue: Document) -> bool:
    return queue["replay_state"] in ("active", "pending")


def _wait_for_end(api: Api, path: str, queue: Document) -> Document:
    """Return the queue once its replay has ended. Like the replay, the wait survives elections."""
    answered_at, note_at, noted = time.monotonic(), 0.0, ""
    while _is_under_way(queue):
        absence = "" if queue["consumers"] else " There is no consumer."
        line = f"Replay {queue_tables.describe_replay(queue)}.{absence}"
        if line != noted and time.monotonic() >= note_at:
            output.note(line)
            note_at, noted = time.monotonic() + _NOTE_INTERVAL_S, line
        time.sleep(_POLL_S)
        try:
            queue, answered_at = api.get(path), time.monotonic()
        except MeshMQError as error:
            if error.code not in TRANSIENT_CODES or time.monotonic() > answered_at + _OUTAGE_S_MAX:
                raise
    return queue


def _print_status(queue: Document, label: str, as_json: bool) -> None:
    summary = f"The replay into {label} is {queue_tables.describe_replay(queue)}."
    if as_json:
        output.say_json(queue)
    if queue["replay_state"] == "failed":
        raise MeshMQError(Problem("replay-failed", summary.replace(" is failed:", " failed:", 1)))
    if not as_json:
        output.say(summary if queue["replay"] else f"There has been no replay into {label}.")
