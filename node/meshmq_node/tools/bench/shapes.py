"""The shapes of traffic: a message's number decides its topic, its body and who must get it."""

from typing import Final

NUMBER_BYTES: Final = 8

_ACTIONS: Final = ["Created", "Updated", "Blocked", "Released"]
_CHANNELS: Final = 8
_PRIME: Final = 1_000_000_007  # Products of two numbers below it fit a machine word.


def filler(body_bytes: int) -> bytes:
    """Return the bytes that follow the number in a message's body.

    The pattern repeats with a prime period, so a body with a displaced piece compares as different.
    """
    return (bytes(range(251)) * (body_bytes // 251 + 1))[: body_bytes - NUMBER_BYTES]


def number_of(body: bytes) -> int:
    return int.from_bytes(body[:NUMBER_BYTES], "big")


def _scatter(number: int) -> int:
    """Return a value that looks random, and is the same in every run."""
    value = number % _PRIME * 618_033_989 % _PRIME
    return (value ^ value >> 15) * 414_213_562 % _PRIME


class Shape:
    def __init__(self, subscribers: int, body_bytes_min: int, body_bytes_max: int) -> None:
        self.subscribers = subscribers
        self._filler = filler(body_bytes_max)
        self._filler_bytes_min = body_bytes_min - NUMBER_BYTES
        self._sizes = body_bytes_max - body_bytes_min + 1

    def body(self, number: int) -> bytes:
        size = self._filler_bytes_min + (_scatter(number) >> 4) % self._sizes
        return number.to_bytes(NUMBER_BYTES, "big") + self._filler[:size]

    def subscriber(self, number: int) -> int:
        raise NotImplementedError

    def topic(self, number: int, subscriber: int) -> str:
        raise NotImplementedError

    def subscription(self, subscriber: int) -> str:
        raise NotImplementedError


class Orders(Shape):
    """Business events: each topic ends in its order's number, so no two are the same.

    Each subscriber takes the orders of one sales organisation.
    """

    def __init__(
        self, prefix: str, subscribers: int, body_bytes_min: int, body_bytes_max: int
    ) -> None:
        super().__init__(subscribers, body_bytes_min, body_bytes_max)
        self._prefix = f"{prefix}Sales/SalesOrder/"
        self._starts = [
            [
                f"{self._prefix}{action}/v1/org{subscriber}/{10 + channel}/"
                for action in _ACTIONS
                for channel in range(_CHANNELS)
            ]
            for subscriber in range(subscribers)
        ]

    def subscriber(self, number: int) -> int:
        return _scatter(number) % self.subscribers

    def topic(self, number: int, subscriber: int) -> str:
        starts = self._starts[subscriber]
        return starts[(_scatter(number) >> 16) % len(starts)] + str(number)

    def subscription(self, subscriber: int) -> str:
        return f"{self._prefix}*/v1/org{subscriber}/>"


class FixedTopics(Shape):
    """The best case: messages go to each of the topics in turn, and so to each subscriber."""

    def __init__(
        self, topics: list[str], subscribers: int, body_bytes_min: int, body_bytes_max: int
    ) -> None:
        super().__init__(subscribers, body_bytes_min, body_bytes_max)
        self._topics = topics

    def subscriber(self, number: int) -> int:
        return number % self.subscribers

    def topic(self, number: int, subscriber: int) -> str:
        return self._topics[number % len(self._topics)]

    def subscription(self, subscriber: int) -> str:
        return self._topics[subscriber]
