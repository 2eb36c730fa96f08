"""Exchanges and bindings as docs/exchanges.md describes them, with no tree, cache or topic."""

from meshmq_node.statemachine.exchanges.settings import BUILT_IN

_DECLARED = "type", "durable", "auto_delete", "internal", "alternate"


def words_of(key):
    return key.split(".") if key else []


def fits(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(fits(pattern[1:], words[at:]) for at in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and fits(pattern[1:], words[1:])


def _has_headers(arguments, properties):
    mode = arguments.pop("x-match", "all")
    found = [
        name in properties and (value is None or repr(value) == repr(properties[name]))
        for name, value in arguments.items()
        if mode.endswith("-with-x") or not name.startswith("x-")
    ]
    return all(found) if mode.startswith("all") else any(found)


class Routing:
    """Each change returns the code of its refusal, or None."""

    def __init__(self):
        self.exchanges = dict(BUILT_IN)
        self.bindings = {}  # By their repr, which tells True from 1.

    def put(self, name, settings, is_declaration):
        if (present := self.exchanges.get(name)) is not None:
            if is_declaration:
                is_same = all(getattr(present, x) == getattr(settings, x) for x in _DECLARED)
                return None if is_same else "declared-otherwise"
            if present.type != settings.type and self._from(name):
                return "exchange-in-use"
        self.exchanges[name] = settings
        return None

    def delete(self, name, if_unused):
        if name in BUILT_IN:
            return "exchange-protected"
        if name not in self.exchanges:
            return "exchange-not-found"
        if if_unused and self._from(name):
            return "exchange-in-use"
        del self.exchanges[name]
        for binding in self._from(name):
            del self.bindings[repr(binding)]
        self.unbind_all(name, to_exchange=True)
        return None

    def bind(self, binding):
        self.bindings[repr(binding)] = binding

    def unbind(self, binding):
        if self.bindings.pop(repr(binding), None) and self.exchanges[binding.source].auto_delete:
            self.delete(binding.source, if_unused=True)

    def unbind_all(self, destination, *, to_exchange):
        for binding in list(self.bindings.values()):
            if (binding.destination, binding.to_exchange) == (destination, to_exchange):
                self.unbind(binding)

    def _from(self, name):
        return [each for each in self.bindings.values() if each.source == name]

    def is_shared(self, name):
        return name in self.exchanges and self.exchanges[name].mesh

    def takers(self, exchange, letter):
        """Return those of one exchange's bindings that take a message."""
        return [each for each in self._from(exchange) if self._takes(each, letter)]

    def _takes(self, binding, letter):
        match self.exchanges[binding.source].type:
            case "direct":
                return binding.key == letter.key
            case "topic":
                return fits(words_of(binding.key), words_of(letter.key))
            case "headers":
                return _has_headers(dict(binding.arguments), dict(letter.properties))
        return True

    def queues_for(self, letter, counts):
        """Return the names of the queues that the bindings lead a message to."""
        queues, passed = set(), set()

        def enter(name):
            if name in passed or name not in self.exchanges:
                counts["ways that led to an exchange again"] += name in passed
                return
            passed.add(name)
            settings, takers = self.exchanges[name], self.takers(name, letter)
            counts[f"messages taken by a {settings.type} exchange"] += bool(takers)
            if not takers and settings.alternate in self.exchanges:
                counts["messages passed to an alternate"] += 1
                enter(settings.alternate)
            for each in takers:
                (enter if each.to_exchange else queues.add)(each.destination)

        enter(letter.exchange)
        return queues
