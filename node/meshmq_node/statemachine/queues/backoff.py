"""The redelivery back-off: how long a message waits after a failed attempt."""

from meshmq_node.statemachine.settings import QueueSettings

FAILING_FROM = 5  # A message that has failed so often is counted as failing.

_FIRST_DELAY_MS = 100
_PROMPT_FAILURES = 2  # This many failures cause no delay, unless the queue sets one.
# More are allowed when a consumer leaves: that fails all the messages that it held, and the next
# consumer must take over at once.
_PROMPT_DEPARTURES = 5
_DOUBLINGS_MAX = 45


def delay_ms(settings: QueueSettings, failures: int, *, has_left: bool, version: int) -> int:
    """Return the delay. `has_left` means that the attempt failed because its consumer left."""
    most_ms = settings.redelivery_delay_max_ms
    if (first_ms := settings.redelivery_delay_ms) and not has_left:
        return _doubled(first_ms, failures, max(most_ms, first_ms))
    if version == 1 or settings.redeliver_at_once:
        return 0
    prompt = _PROMPT_DEPARTURES if has_left else _PROMPT_FAILURES
    return _doubled(_FIRST_DELAY_MS, failures - prompt, most_ms)


def _doubled(first_ms: int, count: int, most_ms: int) -> int:
    return min(first_ms << min(count - 1, _DOUBLINGS_MAX), most_ms) if count > 0 else 0
