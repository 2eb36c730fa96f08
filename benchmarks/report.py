"""Presents the benchmarks' figures, as tables or as JSON."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from benchmarks import table
from benchmarks.results import Figure
from meshmq_node.tools import output

Entry = tuple[str, Figure]  # A figure, with the name of its benchmark.

_HEADINGS = {
    **dict.fromkeys(table.EVENTS, "Events: many publishers, topics and sizes"),
    **dict.fromkeys(table.BEST_CASE, "The best case: one publisher, topic and size"),
    **dict.fromkeys(table.AMQP_091, "AMQP 0-9-1 on three nodes, with confirms"),
}


def document(benchmark: str, figure: Figure) -> dict[str, Any]:
    met = not figure.is_missed if figure.target else None
    heading = _HEADINGS.get(benchmark, "")
    return {"benchmark": benchmark, "heading": heading, **asdict(figure), "met": met}


def show(entries: Sequence[Entry]) -> None:
    for heading, group in itertools.groupby(entries, lambda entry: _HEADINGS.get(entry[0])):
        output.say("")
        if heading:
            output.say(f"{heading}. A ratio above 1 is in MeshMQ's favour.")
            columns = "ROW", "WORK", "MESHMQ", "PEER", "RATIO", "TARGET", ""
            output.say_table([columns, *map(_comparison, group)])
        else:
            output.say_table([("BENCHMARK", "FIGURE", "VALUE", "TARGET", ""), *map(_line, group)])


def _comparison(entry: Entry) -> tuple[str, ...]:
    benchmark, figure = entry
    if not figure.sides:
        return benchmark, figure.name, _value(figure), "", "", "", figure.note
    ours, theirs = figure.sides
    peer = f"{theirs.name}: {_value(theirs)}"
    notes = [f"{side.note} for {side.name}" for side in figure.sides if side.note]
    return benchmark, figure.name, _value(ours), peer, _value(figure), *_verdict(figure, notes)


def _line(entry: Entry) -> tuple[str, ...]:
    benchmark, figure = entry
    notes = [figure.note] if figure.note else []
    return benchmark, figure.name, _value(figure), *_verdict(figure, notes)


def _value(figure: Figure) -> str:
    is_whole = figure.value >= 100 or figure.value == int(figure.value)
    return f"{figure.value:,.{0 if is_whole else 2}f} {figure.unit}"


def _verdict(figure: Figure, notes: list[str]) -> tuple[str, str]:
    if figure.target is None:
        return "", "; ".join(notes)
    relation, bound = figure.target
    return f"{relation} {bound:,g}", "; ".join(["MISSED" if figure.is_missed else "met", *notes])
