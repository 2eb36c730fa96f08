"""The options that set up a queue or a topic endpoint."""

from typing import Any

import click

from meshmq_node.cli import limits
from meshmq_node.cli.decorators import local_option, stacked
from meshmq_node.tools.api_client import Document

options = stacked(
    click.option(
        "--access",
        type=click.Choice(["exclusive", "non-exclusive"]),
        help="One active consumer, as a new queue has, or consumers that take turns.",
    ),
    click.option(
        "--selector",
        metavar="SELECTOR",
        help="Take only the messages that match, such as \"country = 'uk'\", or 'none'.",
    ),
    click.option(
        "--max-bytes",
        type=limits.SIZE,
        help="It is full at this size, or 'none'. A new queue has 5GB.",
    ),
    click.option(
        "--max-messages",
        type=limits.COUNT,
        help="It is full at this depth, or 'none', as a new queue has.",
    ),
    click.option(
        "--overflow",
        type=click.Choice(["refuse", "drop-oldest"]),
        help="When it is full, refuse publishers, as a new queue does, or drop the oldest.",
    ),
    click.option(
        "--order-by-key/--no-order-by-key",
        default=None,
        help="Hand out one message of a key at a time, in order.",
    ),
    click.option(
        "--last-value",
        type=click.Choice(["none", "one", "per-key"]),
        help="Keep only the newest message, or the newest of each key.",
    ),
    click.option(
        "--ttl",
        "ttl_ms",
        type=limits.DURATION,
        help="Dead-letter a message after this long, such as 30s or 2d, or 'none'.",
    ),
    click.option(
        "--max-redeliveries",
        type=limits.COUNT_FROM_ZERO,
        help="Dead-letter a message that still fails after this many, or 'none'.",
    ),
    click.option(
        "--redelivery-delay",
        "redelivery_delay_ms",
        type=limits.DURATION,
        help="Wait this long after a failed attempt, and twice as long each time. With 'none', as "
        "a new queue has, the wait starts at 100ms, after the third.",
    ),
    click.option(
        "--redelivery-delay-max",
        "redelivery_delay_max_ms",
        type=limits.FINITE_DURATION,
        help="The longest such wait. A new queue has 64s.",
    ),
    click.option(
        "--ack-timeout",
        "ack_timeout_ms",
        type=limits.DURATION,
        help="Take messages back from a consumer that holds one this long, or 'none'.",
    ),
    click.option(
        "--dead-letter-queue",
        metavar="NAME",
        help="Where failed messages go, or 'none' to discard them. A new queue has "
        "#DEAD_MSG_QUEUE.",
    ),
    local_option,
)


def given(flags: dict[str, Any]) -> Document:
    """Return the settings that were given, as the API takes them."""
    settings = limits.settings(flags)
    literal = "last_value", "subscription"  # To these, "none" is a value like any other.
    return settings | {key: flags[key] for key in literal if key in settings}
