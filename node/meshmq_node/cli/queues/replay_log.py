"""`meshmq replay-log`, which manages the log that replays read from."""

from typing import Any

import click

from meshmq import units
from meshmq_node.cli.common import prompts, quantities
from meshmq_node.cli.common.shared_options import subscribe_option
from meshmq_node.cli.queues import browsing
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, WouldLose

_PATH = "/api/v1/replay-log"


@click.group(
    "replay-log",
    epilog=output.examples(
        "meshmq replay-log set --max-bytes 400MB --subscribe 'orders/*/1'",
        "meshmq replay-log browse",
    ),
)
def replay_log() -> None:
    """Manage the log of messages that can be replayed."""


@replay_log.command(
    "set",
    epilog=output.examples(
        "meshmq replay-log set --max-bytes '1 GiB' --max-age 7d",
        "meshmq replay-log set --subscribe 'orders/>' --subscribe '!orders/test/>'",
    ),
)
@click.option("--max-bytes", type=quantities.FINITE_SIZE, help="Keep this much. A new log has 1GB.")
@click.option(
    "--max-age", "max_age_ms", type=quantities.DURATION, help="Keep messages this long, or 'none'."
)
@subscribe_option("Log only these topics. May be repeated, and replaces the list.")
@click.option("--all-topics", is_flag=True, help="Log every topic, as a new log does.")
@prompts.yes_option
@target.http_url_option
@output.json_option
def set_log(
    subscriptions: tuple[str, ...],
    all_topics: bool,
    yes: bool,
    url: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Create the log, or change the settings that are given.

    It asks first if the new limits would drop messages.
    """
    if subscriptions and all_topics:
        raise click.UsageError("Choose one of --subscribe and --all-topics.")
    api, settings = Api(url), quantities.settings(flags)
    if subscriptions or all_topics:
        settings["subscriptions"] = subscriptions
    if (log := api.find(_PATH, "replay-log-not-found")) is None:
        output.say_change(api.request("PUT", _PATH, settings), "Created the replay log.", as_json)
        return
    try:
        document = api.request("PUT", _PATH if yes else f"{_PATH}?discard=0", log | settings)
    except WouldLose as refusal:
        consequence = (
            f"{_holding(log)}, and would drop the {refusal.count:,} from before its new limits"
        )
        prompts.confirm(consequence, "Go ahead?")
        document = prompts.send_destructive(api, "PUT", _PATH, refusal.count, log | settings)
    output.say_change(document, "Updated the replay log.", as_json)


@replay_log.command(epilog=output.examples("meshmq replay-log show"))
@target.http_url_option
@output.json_option
def show(url: str, as_json: bool) -> None:
    """Show the log's size, reach and settings."""
    log = Api(url).get(_PATH)
    if as_json:
        output.say_json(log)
        return
    output.say_table(
        [
            *((key, f"{log[key]:,}") for key in ("depth", "bytes", "trimmed")),
            ("oldest", log["oldest_time"] or "-"),
            ("max bytes", quantities.shown(log["max_bytes"])),
            ("max age", quantities.shown_duration(log["max_age_ms"])),
            *(("subscription", each) for each in log["subscriptions"] or ["all topics"]),
        ]
    )


@replay_log.command(epilog=output.examples("meshmq replay-log browse --limit 20"))
@browsing.options
@target.http_url_option
@output.json_option
def browse(url: str, as_json: bool, **flags: Any) -> None:
    """List the logged messages, oldest first."""
    browsing.browse(Api(url), _PATH, flags, as_json)


@replay_log.command(
    epilog=output.examples(
        "meshmq replay-log trim --before 2026-03-01 --dry-run", "meshmq replay-log trim --all --yes"
    )
)
@click.option(
    "--before", "before_ms", type=quantities.TIME, help="A time. With no zone, it is local."
)
@click.option("--all", "everything", is_flag=True, help="Empty the log.")
@click.option("--dry-run", is_flag=True, help="Count, and change nothing.")
@prompts.yes_option
@target.http_url_option
@output.json_option
def trim(
    before_ms: int | None, everything: bool, dry_run: bool, yes: bool, url: str, as_json: bool
) -> None:
    """Delete the log's oldest messages, after asking. Queues keep theirs."""
    if everything == (before_ms is not None):
        raise click.UsageError("Give either --before TIME or --all.")
    api, before = Api(url), None if before_ms is None else units.format_time(before_ms)
    agreed = None
    if not (yes or dry_run):
        agreed = _trim(api, before, dry_run=True)["deleted_messages"]
        count = output.counted(agreed, "message")
        prompts.confirm(f"This would delete {count} from the replay log", "Go ahead?")
    document = _trim(api, before, agreed, dry_run=dry_run)
    count = output.counted(document["deleted_messages"], "message")
    done = "This would delete" if dry_run else "Deleted"
    output.say_change(document, f"{done} {count} from the replay log.", as_json)


@replay_log.command(epilog=output.examples("meshmq replay-log delete"))
@prompts.yes_option
@target.http_url_option
@output.json_option
def delete(yes: bool, url: str, as_json: bool) -> None:
    """Delete the log, after asking. Queues keep their messages."""
    api, agreed = Api(url), None
    if not yes:
        prompts.confirm(_holding(log := api.get(_PATH)), "Delete it for good?")
        agreed = log["depth"]
    document = prompts.send_destructive(api, "DELETE", _PATH, agreed)
    count = output.counted(document["deleted_messages"], "message")
    output.say_change(document, f"Deleted the replay log and {count}.", as_json)


def _trim(api: Api, before: str | None, agreed: int | None = None, *, dry_run: bool) -> Document:
    request = {"before_time": before, "dry_run": dry_run}
    return prompts.send_destructive(api, "POST", f"{_PATH}/trim", agreed, request)


def _holding(log: Document) -> str:
    return f"The replay log holds {output.counted(log['depth'], 'message')}"
