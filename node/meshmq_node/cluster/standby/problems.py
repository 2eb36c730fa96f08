"""Why a request about the standby is refused, or a site that waits for one refuses its clients."""

from collections.abc import Iterable

from meshmq import wire
from meshmq.errors import Problem

NO_STANDBY = Problem(
    "no-standby",
    "The site has no standby that has caught up. Nothing was changed.",
    "Start one with `meshmq serve --standby`, and watch `meshmq standby status`.",
)
UNDER_WAY = Problem(
    "promotion-under-way",
    "Another promotion is under way, or has just finished. This request changed nothing.",
    "See `meshmq standby status`.",
)
BUSY = Problem(
    "membership-busy",
    "Another change to the site's nodes is under way. Nothing was changed.",
    "Try again when it has finished.",
)
PRIMARY_UNREACHABLE = Problem(
    "primary-unreachable",
    "The primary region is out of reach, or has no leader. Nothing was changed.",
    "If the primary region is lost, run `meshmq standby promote --force` at a standby node.",
)
PRIMARY_SILENT = Problem(
    PRIMARY_UNREACHABLE.code,
    "The primary region went out of reach before it answered.",
    PRIMARY_UNREACHABLE.remedy,
)
CALLED_OFF = Problem(
    "promotion-failed",
    "The standby did not take the lead in time, so the regions keep their roles.",
    "See `meshmq standby status`, and try again.",
)
HALF_DONE = Problem(
    CALLED_OFF.code,
    "The promotion began, but too few standby nodes took part. Those that did no longer follow "
    "the primary region.",
    "Run it again once most of them are up. Or, to keep the primary region, choose `meshmq standby "
    "mode async` there, and start the standby's nodes with empty folders.",
)


def unreachable(names: Iterable[str]) -> Problem:
    return Problem(
        wire.NO_STANDBY_CODE,
        f"The site's standby ({', '.join(names)}) is out of reach, and in sync mode nothing is "
        "accepted without it.",
        "Bring it back. Or, if you are sure that it has not been promoted, go on without it: "
        "`meshmq standby mode async`.",
    )


def too_few(names: Iterable[str]) -> Problem:
    return Problem(
        "too-few-standby-nodes",
        f"That needs most of the standby's nodes, and {', '.join(names)} cannot be reached. "
        "Nothing was changed.",
        "Start them, and try again. If most of both regions is gone, see `meshmq site recover`.",
    )


def behind(lag_s: float) -> Problem:
    return Problem(
        "standby-behind",
        f"The standby is {lag_s:,.0f} s behind, and publishers would wait until it had caught up. "
        "Nothing was changed.",
        "Watch `meshmq standby status`, and try again.",
    )


def not_standby(name: str, names: Iterable[str]) -> Problem:
    return Problem(
        "not-standby",
        f"Node {name} is not in the standby, which alone can force a promotion. "
        "Nothing was changed.",
        f"Pass the --url of {' or '.join(names)}.",
    )
