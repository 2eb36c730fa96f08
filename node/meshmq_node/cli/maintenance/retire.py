"""`meshmq site retire`, which takes a site out of the mesh in good order."""

import time
from functools import partial

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common import event_loop, prompts
from meshmq_node.cli.common.retrying import through_failover
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document
from meshmq_node.tools.progress import Progress

_PATH = "/api/v1/site/retirement"
_POLL_S = 0.25
_EXPLAIN_AFTER_S = 2.0  # A wait with no progress is explained after this long.
_GOES_ON = "The retirement goes on. Run the command again to follow it, or call it off by --cancel."


@click.command(
    epilog=output.examples(
        "meshmq site retire --dry-run --url http://lab1:8080",
        "meshmq site retire --url http://lab1:8080",
        "meshmq site retire --cancel --url http://lab1:8080",
    )
)
@click.option("--cancel", is_flag=True, help="Call it off, at any stage, and rejoin the mesh.")
@click.option("--dry-run", is_flag=True, help="Show what the site holds, and change nothing.")
@click.option(
    "--timeout",
    type=event_loop.Seconds(),
    default=30.0,
    help="Stop waiting after this long with no progress. [default: 30]",
)
@prompts.yes_option
@target.http_url_option
@output.json_option
def retire(cancel: bool, dry_run: bool, timeout: float, yes: bool, url: str, as_json: bool) -> None:
    """Take the site at --url out of the mesh, after asking. No message is deleted.

    The site refuses publishers, drains its outboxes, and takes in what other sites had accepted for
    it. Then they forget it. Consumers can go on emptying its queues. If the command is interrupted,
    the site carries on, and running it again shows how far it is.
    """
    if cancel and dry_run:
        raise click.UsageError("Give either --cancel or --dry-run.")
    api = Api(url)
    if cancel:
        answer = api.request("DELETE", _PATH)
        news = "takes messages again" if answer["was_retiring"] else "was not retiring"
        output.say_change(answer, f"Site {answer['name']} {news}.", as_json)
        return
    site = api.get(_PATH)
    if not dry_run:
        site = _follow(api, _start(api, site, yes) if site["stage"] == "active" else site, timeout)
    if as_json:
        output.say_json(site)
    else:
        _print_report(site)
    for warning in site["warnings"]:
        output.note(f"Warning: {warning}")
    if not (dry_run or site["finished"]):
        message = f"Nothing has moved for {timeout:g} s. {' '.join(_waits(site))}"
        raise MeshMQError(Problem("retirement-unfinished", message, _GOES_ON))


def _start(api: Api, site: Document, yes: bool) -> Document:
    if not yes:
        held = output.counted(site["queued_messages"], "message")
        concerns = [
            f"Site {site['name']} will refuse all publishers, and its queues will get nothing that "
            f"is published at other sites from now on. They hold {held}.",
            *site["warnings"],
        ]
        prompts.confirm_warnings(" ".join(concerns))
    # Without consent, the node refuses if a warning has arisen since the question.
    return api.request("POST", f"{_PATH}?confirm=true" if yes or site["warnings"] else _PATH)


def _follow(api: Api, site: Document, timeout: float) -> Document:
    """Return once the retirement has finished, or has made no progress for `timeout`."""
    progress, explained, total = Progress(), set[str](), 0
    last: tuple[int, list[str]] | None = None
    try:
        while not site["finished"]:
            if site["stage"] == "active":
                message = f"Someone has called off the retirement of site {site['name']}."
                raise MeshMQError(Problem("retirement-unfinished", message))
            left = sum(each["outgoing"] + (each["incoming"] or 0) for each in site["sites"])
            total, waits = max(total, left), _waits(site)
            if (left, waits) != last:
                last, changed_at = (left, waits), time.monotonic()
                if left:
                    progress(f"Draining the outboxes, {left:,} to go", total - left, total)
            if (idle_s := time.monotonic() - changed_at) >= timeout:
                break
            for wait in waits if idle_s >= _EXPLAIN_AFTER_S else ():
                if wait not in explained:
                    explained.add(wait)
                    output.note(f"Waiting: {wait}")
            time.sleep(_POLL_S)
            site, _ = through_failover(partial(api.get, _PATH))
    except KeyboardInterrupt:
        output.note(_GOES_ON)
        raise
    return site


def _waits(site: Document) -> list[str]:
    return [each["waiting_for"] for each in site["sites"] if each["waiting_for"]]


def _print_report(site: Document) -> None:
    if site["finished"]:
        output.say(
            f"Site {site['name']} is retired. Its outboxes are empty, and no other site lists it."
        )
    else:
        stage = "active" if site["stage"] == "active" else "retiring"
        output.say(f"Site {site['name']} is {stage}.")
        heading = "SITE", "STATE", "WAITING FOR IT", "WAITING THERE"
        output.say_section(heading, [_site_row(each) for each in site["sites"]])
        output.say()
    _print_queues(site)
    if not site["finished"]:
        return
    if site["queued_messages"]:
        # A move ends once the messages are in the outbox, which is still at this site.
        output.say(
            "Consume those messages, or send them to another site: "
            "`meshmq queue move NAME --all --to REMOTE_QUEUE`. Then run this command again, "
            "which waits until they have arrived. Keep the site's links and nodes until then."
        )
        return
    if diallers := [each["name"] for each in site["sites"] if each["dials_this_site"]]:
        output.say(f"Remove the links to it at {', '.join(diallers)}, with `meshmq link remove`.")
    if not site["warnings"]:
        output.say("Its nodes can be stopped.")


def _site_row(site: Document) -> tuple[str, ...]:
    incoming = "-" if site["incoming"] is None else f"{site['incoming']:,}"
    state = "up" if site["reachable"] else "unreachable"
    return site["name"], state, f"{site['outgoing']:,}", incoming


def _print_queues(site: Document) -> None:
    if not site["queued_messages"]:
        output.say("Its queues are empty.")
        return
    output.say(f"Its queues still hold {output.counted(site['queued_messages'], 'message')}.")
    rows = [
        (each["tenant"], each["name"], f"{each['depth']:,}", each["consumers"])
        for each in site["queues"]
    ]
    output.say_section(("TENANT", "QUEUE", "MESSAGES", "CONSUMERS"), rows)
    if unlisted := site["queues_with_messages"] - len(rows):
        output.say(f"And {output.counted(unlisted, 'smaller queue')}.")
    output.say()
