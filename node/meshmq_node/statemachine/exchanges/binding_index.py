"""Files the bindings that need a test under something that a message must have, so few are tried.

It is kept up to date binding by binding, since a client may bind and publish in turn. Where one is
filed depends on those that came before it, which changes what a message costs and never its route.
"""

from collections import Counter

from meshmq_node.statemachine.exchanges.patterns import Matcher


def needs_test(matcher: Matcher) -> bool:
    headers_test = matcher.headers_test
    if headers_test is not None:
        return not headers_test.passes(frozenset())
    return matcher.key_test is not None


class BindingIndex:
    """Holds bindings that have the same patterns, and so the same exchange."""

    def __init__(self, *, is_by_headers: bool) -> None:
        self.is_by_headers = is_by_headers
        self.places: dict[Matcher, list[object]] = {}
        # By a key's word, where None stands for any word, or by a fact about headers.
        self.filed: dict[object, dict[Matcher, None]] = {}
        self.destinations: Counter[tuple[str, bool]] = Counter()
        # A message has one value for a header, so it meets only one of that header's lists.
        self.most_tried = 0
        self._lists: Counter[object] = Counter()  # This and the next are by header.
        self._longest: dict[object, int] = {}  # It does not shrink while the header has a list.

    def add(self, matcher: Matcher) -> None:
        self.destinations[matcher.binding.destination, matcher.binding.to_exchange] += 1
        places = self.places[matcher] = self._choose(matcher)
        for place in places:
            filed, name = self.filed.setdefault(place, {}), _name_in(place)
            self._lists[name] += not filed
            filed[matcher] = None
            if len(filed) > self._longest.get(name, 0):
                self._longest[name] = len(filed)
                self.most_tried += 1

    def remove(self, matcher: Matcher) -> None:
        destination = matcher.binding.destination, matcher.binding.to_exchange
        self.destinations[destination] -= 1
        if not self.destinations[destination]:
            del self.destinations[destination]
        for place in self.places.pop(matcher):
            del self.filed[place][matcher]
            if not self.filed[place]:
                del self.filed[place]
                name = _name_in(place)
                self._lists[name] -= 1
                if not self._lists[name]:
                    del self._lists[name]
                    self.most_tried -= self._longest.pop(name)

    def _choose(self, matcher: Matcher) -> list[object]:
        needs: list[object] = []
        if matcher.key_test is not None:
            needs += matcher.key_test.words
        elif matcher.headers_test is not None:
            needs += matcher.headers_test.facts
            if not matcher.headers_test.needs_all:
                return needs
        return [min(needs, key=self._length)] if needs else [None]

    def _length(self, place: object) -> int:
        return len(self.filed.get(place, ()))


def _name_in(place: object) -> object:
    """The presence of a header, and its having some value, count as two names."""
    return place[:1] if isinstance(place, tuple) else place
