"""`meshmq trace`, which shows what became of a message, or who would get one on a topic."""

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.base.exchange_topics import address_of, topic_for
from meshmq_node.cli.exchanges import binding_text
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, path_of
from meshmq_node.tools.trace_table import place_rows

_VERDICTS = {True: "yes", False: "no", None: "depends"}


@click.command(
    epilog=output.examples(
        "meshmq trace 5e0c9a1b7d3f2468-12-0",
        "meshmq trace --topic orders/uk/1 --json",
        "meshmq trace --exchange orders --key order.created",
    )
)
@click.argument("message_id", required=False, metavar="[ID]")
@click.option("--topic", metavar="TOPIC", help="Show where a message would go now, and why.")
@click.option("--exchange", metavar="NAME", help="The same, for a message to this exchange.")
@click.option("--key", metavar="KEY", help="Its routing key, with --exchange.")
@target.http_url_option
@output.json_option
def trace(
    message_id: str | None,
    topic: str | None,
    exchange: str | None,
    key: str | None,
    url: str,
    as_json: bool,
) -> None:
    """Show what became of a persistent message, at every site.

    ID is from a receipt or a delivery. The command fails if no site has a record of it.
    """
    if [message_id, topic, exchange].count(None) != 2 or message_id == "":
        raise click.UsageError("Give either a message's ID, --topic TOPIC or --exchange NAME.")
    if exchange is not None:
        topic = topic_for(exchange, key or "")
    elif key is not None:
        raise click.UsageError("--key goes with --exchange.")
    if topic is not None:
        topics.encode_topic(topic)
        document, show = Api(url).get(path_of("routes", topic)), _print_forecast
    else:
        document, show = Api(url).get(path_of("messages", message_id or "")), _print_trace
    (output.say_json if as_json else show)(document)
    if document["stale"]:
        output.note("Warning: the node has no quorum, so this may be out of date.")
    if message_id and not (document["places"] or document.get("kept_from")):
        raise MeshMQError(_not_found(document))


def _print_trace(document: Document) -> None:
    # During an upgrade, a node of release 0.1.0 may be the one to answer.
    kept_from, hidden = document.get("kept_from", []), document.get("hidden")
    if document["places"]:
        output.say_table(place_rows(document))
    else:
        output.say("No place can be shown." if kept_from or hidden else "Nothing was found.")
    binding_text.print_steps(document.get("exchanges", []))
    rows = [(each["site"], each["queue"] or "-", each["why"]) for each in kept_from]
    output.say_section(("SITE", "KEPT FROM", "WHY"), rows)
    reach = [(site, since or "(empty)") for site, since in document["history_since"].items()]
    reach += [(site, "(did not answer)") for site in document["unanswered_sites"]]
    output.say_section(("SITE", "HISTORY SINCE"), reach)
    if document["places"] or kept_from:
        for gap in _gaps(document):
            output.note(f"Warning: {gap}")


def _gaps(document: Document) -> list[str]:
    """Return warnings about what may be missing from the trace."""
    gaps = []
    if hidden := document.get("hidden"):
        records = output.counted(hidden, "record")
        gaps.append(f"It has {records} in queues or outboxes that this user may not see.")
    if silent := ", ".join(document["unanswered_sites"]):
        gaps.append(f"{silent} did not answer, so what happened there is not known.")
    if leaderless := ", ".join(document.get("leaderless_sites", [])):
        gaps.append(f"{leaderless} answered without a leader, and may have left something out.")
    return gaps


def _not_found(document: Document) -> Problem:
    gaps = " ".join(_gaps(document))
    if document.get("hidden"):
        remedy = "An administrator can trace it, or grant them in the user's `queues`."
        return Problem("not-authorized", f"Message {document['id']} was found. {gaps}", remedy)
    if gaps:
        message = f"No site that answered has a record of message {document['id']}. {gaps}"
        return Problem("message-not-found", message, "Try again when every site is up.")
    remedy = "It may have matched no queue, be older than the history, or be another tenant's."
    return Problem("message-not-found", f"No site has a record of {document['id']}.", remedy)


def _print_forecast(document: Document) -> None:
    topic = quoted(document["topic"])
    rows = [
        *(_listener_row(each, _taker(each)) for each in document["queues"]),
        *(_listener_row(each, f"subscriber on {each['node']}") for each in document["subscribers"]),
    ]
    if rows or document.get("exchanges"):
        output.say(f"A message on {topic}, published on this node now:")
        binding_text.print_steps(document.get("exchanges", []))
        output.say_section(("SITE", "TO", "GETS IT", "PATH", "WHY"), rows)
    elif document["topic"].startswith(topics.EXCHANGE_PREFIX):
        output.say(f"This site has no exchange named {quoted(address_of(document['topic'])[0])}.")
    else:
        output.say(f"Nothing subscribes to {topic}, here or at any site that this one knows of.")
    if document["truncated"]:
        output.note("There are more queues or subscribers than are shown.")
    if document["refusal"]:
        output.say()
        output.say(f"For a persistent message: {document['refusal']}")


def _taker(row: Document) -> str:
    return f"exchange {row['exchange']}" if "exchange" in row else f"queue {row['queue']}"


def _listener_row(listener: Document, who: str) -> tuple[str, ...]:
    path = "none" if listener["path"] is None else " > ".join(listener["path"]) or "here"
    verdict = _VERDICTS[listener["delivered"]]
    if listener["path"] is None and verdict != "no":
        verdict = "later"
    return listener["site"], who, verdict, path, listener["why"]
