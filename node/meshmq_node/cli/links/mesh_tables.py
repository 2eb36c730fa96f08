"""Prints the other sites, and the links to them."""

from collections.abc import Sequence

from meshmq.topics import DEFAULT_TENANT
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Document

_LINK_HEADING = "LINK", "SITE", "STATE", "NODE", "ROUND TRIP"
_COUNTERS = {
    "bytes_sent": "BYTES OUT",
    "bytes_received": "BYTES IN",
    "direct_sent": "DIRECT OUT",
    "direct_dropped": "DROPPED",
}
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "min": 60}


def print_mesh(mesh: Document) -> None:
    heading = "SITE", "STATE", "HOPS", "NEXT HOP", "OUTBOX", "OLDEST", "FORWARDED", "SUBSCRIPTIONS"
    _print_with_problems(heading, [(_site_row(site), site["problem"]) for site in mesh["sites"]])
    _print_outboxes(mesh["sites"])
    for site in (each for each in mesh["sites"] if each["missed"]):
        missed = output.counted(site["missed"], "message")
        output.say(f"This site has no record of {missed} that {site['name']} no longer holds.")
    links = [
        (
            (*_link_row(link), *(f"{link['counters'][key]:,}" for key in _COUNTERS)),
            link["problem"],
        )
        for link in mesh["links"]
    ]
    _print_with_problems((*_LINK_HEADING, *_COUNTERS.values()), links)


def print_named_links(links: Sequence[Document]) -> None:
    rows = [
        (
            link["name"] or ("(--link)" if link["address"] else "-"),
            *_link_row(link),
            link["problem"] or "",
        )
        for link in links
    ]
    output.say_table([("NAME", "ADDRESS", *_LINK_HEADING[1:], "PROBLEM"), *rows])


def describe_outbox(site: Document) -> str:
    depth = output.counted(site["outbox_depth"], "message")
    age = f", the oldest for {_age(site)}" if site["oldest_waiting"] else ""
    return f"The outbox for site {site['name']} holds {depth}{age}"


def _print_outboxes(sites: Sequence[Document]) -> None:
    """Print each tenant's outbox, because the table of sites shows only the sum over tenants."""
    rows = [
        (site["name"], each["tenant"], f"{each['depth']:,}", _span(each["oldest_age_ms"]))
        for site in sites
        for each in site.get("outboxes", ())  # A node of release 0.1.0 does not list them.
    ]
    if any(tenant != DEFAULT_TENANT for _, tenant, *_ in rows):
        output.say_section(("WAITING FOR", "TENANT", "MESSAGES", "OLDEST"), rows)


def _print_with_problems(
    heading: tuple[str, ...], rows: Sequence[tuple[tuple[str, ...], str | None]]
) -> None:
    last = "PROBLEM" if any(problem for _, problem in rows) else ""
    output.say_section((*heading, last), [(*row, problem or "") for row, problem in rows])


def _site_row(site: Document) -> tuple[str, ...]:
    reached = "retiring" if site.get("retiring") else "up"
    return (
        site["name"],
        reached if site["reachable"] else "no-leader" if site["path"] else "unreachable",
        str(site["hops"] or "-"),
        site["next_hop"] or "-",
        f"{site['outbox_depth']:,}",
        _age(site) if site["oldest_waiting"] else "-",
        f"{site['forwarded']:,}",
        f"{site['subscriptions']:,}",
    )


def _link_row(link: Document) -> tuple[str, ...]:
    trip = "-" if link["round_trip_ms"] is None else f"{link['round_trip_ms']:,.1f} ms"
    address = link["address"] or "(incoming)"
    return address, link["site"] or "?", link["state"], link["node"] or "?", trip


def _age(site: Document) -> str:
    return _span(site["oldest_waiting"]["age_ms"])


def _span(age_ms: int) -> str:
    seconds = age_ms / 1000
    for unit, length in _SECONDS_BY_UNIT.items():
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.1f} s"
