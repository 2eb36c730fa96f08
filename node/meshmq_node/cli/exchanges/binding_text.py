"""Fetches bindings, and shows them as text."""

import json
from urllib.parse import urlencode

from meshmq.errors import quoted
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document


def fetch(api: Api, **ends: str | None) -> list[Document]:
    query = urlencode({end: name for end, name in ends.items() if name}, errors="surrogateescape")
    found = api.find(f"/api/v1/bindings?{query}", "not-found")  # Release 0.1.0 has no such route.
    return found["bindings"] if found else []


def destination(binding: Document) -> str:
    kind = "exchange" if binding["queue"] is None else "queue"
    return f"{kind} {quoted(binding[kind])}"


def condition(binding: Document) -> str:
    """Return what a binding matches, as words to follow one of its ends."""
    key = f", by the key {quoted(binding['key'])}" if binding["key"] else ""
    return key + (f", with {_arguments(binding)}" if binding["arguments"] else "")


def incoming(binding: Document) -> str:
    return f"from exchange {quoted(binding['source'])}{condition(binding)}"


def outgoing(binding: Document) -> str:
    return f"to {destination(binding)}{condition(binding)}"


def print_list(bindings: list[Document]) -> None:
    if not bindings:
        output.say("There are none.")
        return
    rows = [
        (each["source"], destination(each), each["key"] or "-", _arguments(each) or "-")
        for each in bindings
    ]
    output.say_table([("EXCHANGE", "TO", "KEY", "ARGUMENTS"), *rows])


def print_steps(steps: list[Document]) -> None:
    """Print the exchanges of a trace or a forecast."""
    rows = []
    for step in steps:
        ways = list(map(outgoing, step["bindings"]))
        if step["more_bindings"]:
            ways.append(f"by {output.counted(step['more_bindings'], 'binding')} not shown")
        if step["alternate"] is not None:
            ways.append(f"to its alternate {quoted(step['alternate'])}, if no binding matches")
        rows += [(step["name"], step["type"], way) for way in ways or ["by no binding"]]
    output.say_section(("EXCHANGE", "TYPE", "PASSES IT ON"), rows)


def _arguments(binding: Document) -> str:
    pairs = binding["arguments"].items()
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
