"""The table of where a message went, which `meshmq trace` and the demo both print."""

from meshmq_node.tools.api_client import Document

_TIMES = "arrived_at", "delivered_at", "ended_at"


def place_rows(document: Document) -> list[tuple[str, ...]]:
    """Return a heading, and a row for each queue that the message reached."""
    last = ("WHY",) if any(place.get("why") for place in document["places"]) else ()
    return [
        ("SITE", "QUEUE", "STATE", "DELIVERIES", "ARRIVED", "DELIVERED", "ENDED", *last),
        *(
            (
                place["site"],
                place["queue"],
                place["state"],
                f"{place['deliveries']:,}",
                *(place[key] or "-" for key in _TIMES),
                *(place["why"] or "" for _ in last),
            )
            for place in document["places"]
        ),
    ]
