"""The commands of `meshmq queue` that look at messages, or act on some of them."""

import asyncio
import json
from typing import Any
from urllib.parse import quote

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.cli.common import message_formats, prompts
from meshmq_node.cli.common.stdout_writer import open_printer
from meshmq_node.cli.queues import backlog_move, browsing
from meshmq_node.cli.queues.shared_commands import QUEUE
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document
from meshmq_node.tools.progress import Progress

_ID = "5e0c9a1b7d3f2468-12-0"
_STATES = "ready", "in-flight", "scheduled", "retrying", "blocked"

_ids_argument = click.argument("ids", nargs=-1, required=True, metavar="ID...")
_to_option = click.option("--to", metavar="NAME", required=True, help="The other queue.")


@click.command(
    epilog=output.examples(
        "meshmq queue browse orders --selector \"country = 'uk'\"",
        "meshmq queue browse '#DEAD_MSG_QUEUE' --limit none --json > dead.jsonl",
    )
)
@click.argument("name")
@click.option("--state", type=click.Choice(_STATES), help="Only those in this state.")
@browsing.options
@target.http_url_option
@output.json_option
def browse(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """List a queue's messages, and consume nothing."""
    browsing.browse(Api(url), QUEUE.path(name), flags, as_json)


@click.command(epilog=output.examples("meshmq queue scheduled reminders"))
@click.argument("name")
@browsing.options
@target.http_url_option
@output.json_option
def scheduled(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """List the messages that are not yet due."""
    browsing.browse(Api(url), QUEUE.path(name), flags | {"state": "scheduled"}, as_json)


@click.command(
    "show-message",
    epilog=output.examples(
        f"meshmq queue show-message orders {_ID}",
        f"meshmq queue show-message images {_ID} --raw > image.png",
    ),
)
@click.argument("name")
@click.argument("message_id", metavar="ID")
@click.option("--raw", is_flag=True, help="Write the body byte for byte, to a file or a pipe.")
@target.http_url_option
@output.json_option
def show_message(name: str, message_id: str, raw: bool, url: str, as_json: bool) -> None:
    """Show one message in full, and consume nothing."""
    message_formats.check_raw(raw, as_json)
    message = Api(url).get(_path(name, message_id))
    if raw:
        asyncio.run(open_printer().write(browsing.body_of(message)))
    elif as_json:
        output.say_json(message)
    else:
        rows = [
            (key.replace("_", " "), value if isinstance(value, str) else json.dumps(value))
            for key, value in message.items()
            if value not in (None, "", {}) and key not in ("body", "body_encoding", "truncated")
        ]
        output.say_table([*rows, ("body", browsing.preview(message))])


@click.command(
    "delete-message", epilog=output.examples(f"meshmq queue delete-message orders {_ID}")
)
@click.argument("name")
@_ids_argument
@prompts.yes_option
@target.http_url_option
@output.json_option
def delete_message(name: str, ids: tuple[str, ...], yes: bool, url: str, as_json: bool) -> None:
    """Delete messages by their ids, after asking.

    Where a queue holds a message twice, `browse` shows an ID for each copy.
    """
    api = Api(url)
    _delete(api, name, list(_states(api, name, ids)), yes, as_json)


@click.command(epilog=output.examples(f"meshmq queue cancel reminders {_ID}"))
@click.argument("name")
@_ids_argument
@prompts.yes_option
@target.http_url_option
@output.json_option
def cancel(name: str, ids: tuple[str, ...], yes: bool, url: str, as_json: bool) -> None:
    """Delete scheduled messages that are not yet due, after asking."""
    api = Api(url)
    states = _states(api, name, ids)
    for message_id, state in states.items():
        if state != "scheduled":
            message = f"Message {message_id} is {state}, and not scheduled. Nothing was deleted."
            remedy = "To delete it all the same, use `meshmq queue delete-message`."
            raise MeshMQError(Problem("not-scheduled", message, remedy))
    _delete(api, name, list(states), yes, as_json)


def _states(api: Api, name: str, ids: tuple[str, ...]) -> dict[str, str]:
    """Look up every message before acting, so that one mistyped id leaves nothing half done."""
    return {each: api.get(f"{_path(name, each)}?body_bytes=0")["state"] for each in ids}


def _delete(api: Api, name: str, ids: list[str], yes: bool, as_json: bool) -> None:
    if not yes:
        messages = output.counted(len(ids), "message")
        prompts.confirm(f"This deletes {messages} from {QUEUE.label(name)}", "Go ahead?")
    for each in ids:
        document = api.request("DELETE", _path(name, each))
        output.say_change(document, f"Deleted {each} from {QUEUE.label(name)}.", as_json)


@click.command(epilog=output.examples(f"meshmq queue copy orders {_ID} --to samples"))
@click.argument("name")
@_ids_argument
@_to_option
@target.http_url_option
@output.json_option
def copy(name: str, ids: tuple[str, ...], to: str, url: str, as_json: bool) -> None:
    """Copy messages to another queue."""
    _transfer(Api(url), name, ids, "copy", {"to": to}, as_json)


@click.command(
    epilog=output.examples(
        f"meshmq queue move orders {_ID} --to parked",
        "meshmq queue move orders --all --to parked",
        "meshmq queue move '#OUTBOX/lab' --all --to parked",
    )
)
@click.argument("name")
@click.argument("ids", nargs=-1, metavar="[ID...]")
@click.option("--all", "is_all", is_flag=True, help="The whole backlog, also of an outbox.")
@_to_option
@click.option("--dry-run", is_flag=True, help="With --all, count them and change nothing.")
@target.http_url_option
@output.json_option
def move(
    name: str, ids: tuple[str, ...], is_all: bool, to: str, dry_run: bool, url: str, as_json: bool
) -> None:
    """Move messages to the end of another queue.

    --all moves what NAME holds now, in order, except what consumers hold. It stops if the other
    queue fills. If it is interrupted, run it again.
    """
    if is_all == bool(ids):
        raise click.UsageError("Give either the messages' IDs, or --all.")
    if is_all:
        backlog_move.move_all(Api(url), name, to, as_json, dry_run=dry_run)
    elif dry_run:
        raise click.UsageError("--dry-run goes only with --all.")
    else:
        _transfer(Api(url), name, ids, "move", {"to": to}, as_json)


def _transfer(
    api: Api, name: str, ids: tuple[str, ...], action: str, request: Document, as_json: bool
) -> None:
    done = {"copy": "Copied", "move": "Moved", "send-back": "Sent back"}[action]
    for each in _states(api, name, ids):
        document = api.request("POST", f"{_path(name, each)}/{action}", request)
        output.say_change(document, f"{done} {each} to {QUEUE.label(document['to'])}.", as_json)


@click.command(
    "send-back",
    epilog=output.examples(
        "meshmq queue send-back --origin orders --dry-run",
        f"meshmq queue send-back '#DEAD_MSG_QUEUE' {_ID}",
    ),
)
@click.argument("name", default=topics.DEAD_MESSAGE_QUEUE)
@click.argument("ids", nargs=-1, metavar="[ID...]")
@click.option("--origin", metavar="NAME", help="Only those that came from this queue.")
@click.option("--dry-run", is_flag=True, help="Count them, and change nothing.")
@target.http_url_option
@output.json_option
def send_back(
    name: str, ids: tuple[str, ...], origin: str | None, dry_run: bool, url: str, as_json: bool
) -> None:
    """Return dead letters to the queues that they came from.

    NAME is the queue that holds them, by default #DEAD_MSG_QUEUE. Without an ID, all are sent.
    """
    if ids and (origin is not None or dry_run):
        raise click.UsageError("With an ID, give neither --origin nor --dry-run.")
    api = Api(url)
    if ids:
        _transfer(api, name, ids, "send-back", {}, as_json)
        return
    document = _send_all_back(api, QUEUE.path(name), {"origin": origin, "dry_run": dry_run})
    messages = output.counted(document["sent_back"], "message")
    output.say_change(document, f"{'Would send' if dry_run else 'Sent'} back {messages}.", as_json)
    if document["problem"]:
        left = f"Some cannot go back, and {output.counted(document['left'], 'message')} stayed."
        raise MeshMQError(Problem("not-sent-back", f"{left} {document['problem']}"))


def _send_all_back(api: Api, path: str, request: Document) -> Document:
    # A consumer may reject them again as fast as they return, so the depth at the start is a bound.
    depth, sent, progress = api.get(path)["depth"], 0, Progress()
    while True:
        answer = api.request("POST", f"{path}/send-back", request)
        sent += answer["sent_back"]
        if request["dry_run"] or not (answer["more"] and answer["sent_back"] and sent < depth):
            return answer | {"sent_back": sent}
        progress("Sending back", sent, depth)


def _path(name: str, message_id: str) -> str:
    if not message_id.strip("."):  # The path would then name every message, or the queue.
        raise click.UsageError(f"{quoted(message_id)} is not a message's id.")
    return f"{QUEUE.path(name)}/messages/{quote(message_id, safe='', errors='surrogateescape')}"


COMMANDS = browse, scheduled, show_message, delete_message, cancel, copy, move, send_back
