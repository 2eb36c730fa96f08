"""The commands for rules: `meshmq rule`, `receiver`, `topic-template`, `event` and `catalogue`."""

import json
from base64 import b64encode
from typing import Any, BinaryIO
from urllib.parse import urlencode

import click

from meshmq.errors import InvalidInput, invalid
from meshmq_node.cli.common import message_input, prompts
from meshmq_node.cli.common.resources import Resource
from meshmq_node.cli.common.shared_options import Decorator, content_type_option, property_option
from meshmq_node.cli.rules import rule_options
from meshmq_node.cli.rules.rule_options import settings, with_options
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_RULE = Resource("rule", "partners", ("name", "state", "node", "depth", "receiver", "description"))
_RECEIVER = Resource("receiver", "erp", ("name", "state", "depth", "url", "used_by", "description"))
_TEMPLATE = Resource("topic-template", "by-country", ("name", "used_by", "description"))
_EVENT = Resource("event", "order-created", ("name", "topic", "description"))

_SAMPLE_BYTES_MAX = 1_000_000
_OUTCOMES = {
    "published": "It would be republished.",
    "posted": "It would be posted.",
    "dropped": "It would go no further.",
    "needs-record": "To go on, give the lookup's answer with --record.",
    "dead-lettered": "It would be dead-lettered, as {reason}: {message}",
    "not-authorized": "The rule would not run. {message}",
}


def _group(
    resource: Resource, text: str, options: tuple[Decorator, ...], example: str
) -> click.Group:
    command = f"meshmq {resource.noun}"
    example = f"{command} create {resource.example} {example}"

    @click.command(help=f"Create the {resource.noun}.", epilog=output.examples(example))
    @click.argument("name")
    @with_options(options)
    def create(name: str, url: str, as_json: bool, **flags: Any) -> None:
        resource.create(name, settings(flags), Api(url), as_json)

    @click.command(epilog=output.examples(f"{command} update {resource.example} --local"))
    @click.argument("name")
    @with_options(options)
    def update(name: str, url: str, as_json: bool, **flags: Any) -> None:
        """Change the settings that are given. '' removes one."""
        resource.update(name, settings(flags), Api(url), as_json)

    commands = [create, update, *resource.commands(), resource.deletion()]
    epilog = output.examples(example, f"{command} list")
    return click.Group(resource.noun, commands, help=text, epilog=epilog)


rule = _group(
    _RULE,
    "Manage rules, which filter and shape events, and republish or post them.",
    rule_options.RULE,
    "--subscribe 'sap/>' --topic-template by-country",
)
receiver = _group(
    _RECEIVER,
    "Manage receivers: the URLs that rules post to, and look records up at.",
    rule_options.RECEIVER,
    "--to https://erp.example/events --auth bearer --secret-file token",
)
topic_template = _group(
    _TEMPLATE,
    "Manage topic templates, which build a topic from an event.",
    rule_options.TEMPLATE,
    "--level partners --level value:data.Country",
)
event = _group(
    _EVENT,
    "Declare events, for the catalogue.",
    rule_options.EVENT,
    "--topic 'orders/created/*' --description 'A new sales order'",
)


@receiver.command(epilog=output.examples("meshmq receiver bind erp orders --path /orders"))
@click.argument("receiver")
@click.argument("queue")
@click.option("--name", metavar="NAME", help="Of the rule that does it. [default: the queue's]")
@with_options(rule_options.POSTING)
def bind(name: str | None, url: str, as_json: bool, **flags: Any) -> None:
    """Post a queue's messages to a receiver. `meshmq rule delete` undoes it."""
    _RULE.create(name or flags["queue"], settings(flags), Api(url), as_json)


@rule.command(epilog=output.examples("meshmq rule delete partners"))
@click.argument("name")
@prompts.yes_option
@target.http_url_option
@output.json_option
def delete(name: str, yes: bool, url: str, as_json: bool) -> None:
    """Delete a rule. If messages wait in its own queue, it asks first."""
    api, path, agreed = Api(url), _RULE.path(name), None if yes else 0
    if not yes and (found := api.get(path))["depth"] and not found["queue"]:
        agreed = found["depth"]
        consequence = f"The {_RULE.label(name)} holds {output.counted(found['depth'], 'message')}"
        prompts.confirm(consequence, "Delete it for good?")
    document = prompts.send_destructive(api, "DELETE", path, agreed)
    messages = output.counted(document["deleted_messages"], "message")
    output.say_change(document, f"Deleted {_RULE.label(name)} and {messages}.", as_json)


@rule.command(
    "test",
    epilog=output.examples("meshmq rule test partners sample.json --topic sap/partner/changed"),
)
@click.argument("name")
@click.argument("file", type=click.File("rb"))
@click.option("--topic", metavar="TOPIC", help="[default: the rule's first subscription]")
@property_option
@click.option("--key", metavar="KEY", help="The message's key.")
@content_type_option
@click.option("--record", type=click.File("rb"), help="JSON that stands for the lookup's answer.")
@target.http_url_option
@output.json_option
def dry_run_rule(
    name: str,
    file: BinaryIO,
    pairs: tuple[str, ...],
    record: BinaryIO | None,
    url: str,
    as_json: bool,
    **sample: Any,
) -> None:
    """Show what each step makes of a sample, whose body is in FILE. Nothing is sent."""
    sample["body_base64"] = b64encode(_read(file)).decode()
    sample["properties"] = dict(map(message_input.property_of, pairs))
    if record is not None:
        sample["record"] = _read_record(record)
    result = Api(url).request("POST", f"{_RULE.path(name)}/test", sample)
    if as_json:
        output.say_json(result)
        return
    output.say_table([row for step in result["steps"] for row in _rows(step)])
    output.say(f"{_OUTCOMES[result['outcome']].format_map(result)} Nothing was sent.")


def _read(file: BinaryIO) -> bytes:
    if len(content := message_input.read_body(file)) > _SAMPLE_BYTES_MAX:
        raise invalid("body", f"A sample may have {_SAMPLE_BYTES_MAX:,} bytes at most.")
    return content


def _read_record(file: BinaryIO) -> Any:
    """Read a file as a rule reads the answer to its lookup."""
    from meshmq_node.rules import odata_pages  # The other commands should not wait for this import.

    content = _read(file)
    try:
        return odata_pages.read(content, None)
    except InvalidInput as error:
        raise invalid("json", str(error)) from None


def _rows(step: Document) -> list[tuple[str, str]]:
    words = [step[key] for key in ("topic", "method", "url") if key in step]
    words += (
        json.dumps(step[key], ensure_ascii=False) for key in ("body", "record") if key in step
    )
    if "passed" in step:
        words.append("passed" if step["passed"] else "dropped")
    headers = [("", f"{name}: {value}") for name, value in step.get("headers", {}).items()]
    return [(step["step"].replace("_", " "), " ".join(words)), *headers]


@click.command(epilog=output.examples("meshmq catalogue", "meshmq catalogue sales order"))
@click.argument("words", nargs=-1)
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=100, help="Of each kind. [default: 100]"
)
@target.http_url_option
@output.json_option
def catalogue(words: tuple[str, ...], limit: int, url: str, as_json: bool) -> None:
    """Search the declared events, the topics seen, and rules with their parts."""
    query = urlencode({"search": " ".join(words), "limit": limit}, errors="replace")
    found = Api(url).get(f"/api/v1/catalogue?{query}")
    if as_json:
        output.say_json(found)
        return
    events, topics, parts = found["events"], found["topics"], found["parts"]
    counts = (events, "declared event"), (topics, "topic"), (parts, "part")
    more = " There are more: add a word, or raise --limit." if found["more"] else ""
    output.say(
        f"Found {', '.join(output.counted(len(each), noun) for each, noun in counts)}.{more}"
    )
    use = "TOPIC", "COUNT", "LAST", "SUBSCRIBERS"
    rows = [(each["name"], *_use(each), each["description"]) for each in events]
    output.say_section(("EVENT", *use, "DESCRIPTION"), rows)
    output.say_section(use, list(map(_use, topics)))
    output.say_section(("KIND", "NAME", "DESCRIPTION"), [list(each.values()) for each in parts])


def _use(entry: Document) -> tuple[str, ...]:
    subscribers = [
        f"{kind.removesuffix('s')} {name}"
        for kind, names in entry["subscribers"].items()
        for name in names
    ]
    return (
        entry["topic"],
        f"{entry['count']:,}",
        entry["last_time"] or "-",
        ", ".join(subscribers) or "-",
    )
