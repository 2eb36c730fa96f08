"""A compiled selector, and the cache of them."""

from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from meshmq.envelope import Stamp, body_start
from meshmq_node.base.selectors.fields import Candidate, Evaluate
from meshmq_node.base.selectors.parser import Parser

_CACHED_MAX = 1024
_TOKEN_NS = 200


@dataclass(frozen=True, slots=True)
class Selector:
    text: str
    _evaluate: Evaluate = field(compare=False, repr=False)
    cost_ns: int  # The rough worst cost of testing one message.
    search_ns: int  # The further cost for each byte of the message's topic and header.

    def matches(self, stamp: Stamp, offset: int, envelope: bytes) -> bool:
        """Test the message `offset` places after the stamp's. Its body may be left out."""
        if len(envelope) < 3 or len(envelope) < body_start(envelope):
            return False
        return self.accepts(Candidate(stamp, offset, envelope))

    def accepts(self, candidate: Candidate) -> bool:
        """Test a candidate. Selectors that are given the same one decode its header only once."""
        try:
            return self._evaluate(candidate) is True
        except (msgspec.DecodeError, RecursionError, UnicodeError, TypeError):
            return False  # Nodes refuse such envelopes, but one must not stop the state machine.


@lru_cache(maxsize=_CACHED_MAX)
def compile_selector(text: str) -> Selector:
    """Raises InvalidInput, with the position of the fault. An empty selector matches all."""
    parser = Parser(text)
    evaluate = parser.parse()
    return Selector(text, evaluate, parser.token_count * _TOKEN_NS, parser.search_ns)
