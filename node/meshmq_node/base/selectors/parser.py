"""A recursive-descent parser of selectors. Only parentheses recurse; chains are read in a loop.

It is written by hand because SQL parsers accept another grammar than JMS's, and because replicas
must agree on every selector, which a library's upgrade could change.
"""

from collections.abc import Callable

from meshmq.errors import InvalidInput, nearest, quoted
from meshmq_node.base.selectors import operators
from meshmq_node.base.selectors.fields import (
    HEADERS,
    OWN_HEADERS,
    Evaluate,
    Kind,
    Term,
    property_named,
)
from meshmq_node.base.selectors.like import Pattern
from meshmq_node.base.selectors.tokens import Token, fault, number, tokenize

NESTING_MAX = 32

_QUOTING = "Text goes in 'single quotes', and a name that holds a dash in \"double quotes\"."


class Parser:
    """Has a method for each level of precedence, from the loosest to the tightest."""

    def __init__(self, text: str) -> None:
        self._tokens = tokenize(text)
        self._place = 0
        self._depth = 0
        self.token_count = len(self._tokens)
        self.search_ns = 0  # The total cost per character of the LIKE patterns read so far.

    def parse(self) -> Evaluate:
        if self._take("end"):
            return operators.constant(True)
        start, term = self._next, self._or()
        self._expect("end", "an operator, or the end")
        return _as(Kind.TRUTH, start, term)

    @property
    def _next(self) -> Token:
        return self._tokens[self._place]

    def _take(self, *kinds: str) -> Token | None:
        if (token := self._next).kind not in kinds:
            return None
        self._place += 1
        return token

    def _expect(self, kind: str, wanted: str) -> Token:
        if token := self._take(kind):
            return token
        raise self._unexpected(wanted)

    def _unexpected(self, wanted: str) -> InvalidInput:
        token = self._next
        if token.kind == "NULL":
            return fault(token.start, "NULL cannot stand here", "Write IS NULL or IS NOT NULL.")
        found = "it ends" if token.kind == "end" else f"it has {quoted(token.source)}"
        return fault(token.start, f"{found} where it needs {wanted}")

    def _or(self) -> Term:
        return self._junction("OR", self._and)

    def _and(self) -> Term:
        return self._junction("AND", self._not)

    def _junction(self, keyword: str, read: Callable[[], Term]) -> Term:
        start, first = self._next, read()
        if self._next.kind != keyword:
            return first
        parts = [_as(Kind.TRUTH, start, first)]
        while self._take(keyword):
            parts.append(_as(Kind.TRUTH, self._next, read()))
        return Term(Kind.TRUTH, operators.junction(parts, decisive=keyword == "OR"))

    def _not(self) -> Term:
        count = 0
        while self._take("NOT"):
            count += 1
        start, term = self._next, self._predicate()
        if not count:
            return term
        once = operators.negation(_as(Kind.TRUTH, start, term))
        return Term(Kind.TRUTH, once if count % 2 else operators.negation(once))

    def _predicate(self) -> Term:
        place, start, left = self._place, self._next, self._sum()
        is_name = self._place == place + 1 and start.kind in ("name", "quoted")
        if symbol := self._take(*operators.COMPARISONS):
            return Term(Kind.TRUTH, self._comparison(start, left, symbol))
        negated = bool(self._take("NOT"))
        if self._take("BETWEEN"):
            return Term(Kind.TRUTH, self._between(_as(Kind.NUMBER, start, left), negated))
        keyword = self._take("IN", "LIKE") if negated else self._take("IN", "LIKE", "IS")
        if keyword is None:
            if negated:
                raise self._unexpected("BETWEEN, IN or LIKE")
            return left
        if not is_name:
            raise fault(start.start, f"{keyword.kind} must follow a single name", _QUOTING)
        if keyword.kind == "IS":
            negated = bool(self._take("NOT"))
            self._expect("NULL", "NULL")
            test = operators.is_null(left.evaluate)
        else:
            text = _as(Kind.TEXT, start, left)
            test = operators.text_test(text, self._in() if keyword.kind == "IN" else self._like())
        return Term(Kind.TRUTH, operators.negation(test) if negated else test)

    def _comparison(self, start: Token, left: Term, symbol: Token) -> Evaluate:
        place, right_start, right = self._place, self._next, self._sum()
        if symbol.kind not in operators.EQUALITIES:
            remedy = "Only numbers have an order. Compare the rest with = or <>."
            first = _as(Kind.NUMBER, start, left, remedy)
            second = _as(Kind.NUMBER, right_start, right, remedy)
            return operators.comparison(symbol.kind, first, second)
        if Kind.ANY not in (left.kind, right.kind) and left.kind is not right.kind:
            cause = f"it compares {left.kind.value} with {right.kind.value}"
            raise fault(symbol.start, cause, _QUOTING)
        if (start.kind, right_start.kind, self._place) == ("name", "quoted", place + 1):
            # As in region = "uk", which would compare two properties, and never match.
            remedy = "Put text in 'single quotes'. If you mean a property, put it in parentheses."
            raise fault(right_start.start, "double quotes make a name, and not text", remedy)
        return operators.equality(symbol.kind, left, right)

    def _between(self, part: Evaluate, negated: bool) -> Evaluate:
        low = _as(Kind.NUMBER, self._next, self._sum())
        self._expect("AND", "AND")
        high = _as(Kind.NUMBER, self._next, self._sum())
        return operators.between(part, low, high, negated=negated)

    def _text(self) -> Token:
        return self._expect("text", "text in single quotes")

    def _in(self) -> Callable[[str], bool]:
        self._expect("(", "'('")
        members = {self._text().unquoted}
        while self._take(","):
            members.add(self._text().unquoted)
        self._expect(")", "',' or ')'")
        return members.__contains__

    def _like(self) -> Callable[[str], bool]:
        pattern = self._text()
        escape = self._text() if self._take("ESCAPE") else None
        if escape and len(escape.unquoted) != 1:
            raise fault(escape.start, "ESCAPE takes exactly one character")
        try:
            compiled = Pattern(pattern.unquoted, escape.unquoted if escape else None)
        except ValueError as error:
            raise fault(pattern.start, str(error)) from None
        self.search_ns += compiled.search_ns
        return compiled.matches

    def _sum(self) -> Term:
        return self._arithmetic(("+", "-"), self._product)

    def _product(self) -> Term:
        return self._arithmetic(("*", "/"), self._signed)

    def _arithmetic(self, symbols: tuple[str, str], read: Callable[[], Term]) -> Term:
        start, term = self._next, read()
        if self._next.kind not in symbols:
            return term
        first, steps = _as(Kind.NUMBER, start, term), []
        while symbol := self._take(*symbols):
            steps.append((symbol.kind, _as(Kind.NUMBER, self._next, read())))
        return Term(Kind.NUMBER, operators.arithmetic(first, steps))

    def _signed(self) -> Term:
        signs = []
        while sign := self._take("+", "-"):
            signs.append(sign.kind)
        negative = signs.count("-") % 2 == 1
        if literal := self._take("number"):
            return Term(Kind.NUMBER, operators.constant(number(literal, negative=negative)))
        start, term = self._next, self._primary()
        if not signs:
            return term
        step = "*", operators.constant(-1 if negative else 1)
        return Term(Kind.NUMBER, operators.arithmetic(_as(Kind.NUMBER, start, term), [step]))

    def _primary(self) -> Term:
        if token := self._take("text"):
            return Term(Kind.TEXT, operators.constant(token.unquoted))
        if token := self._take("TRUE", "FALSE"):
            return Term(Kind.TRUTH, operators.constant(token.kind == "TRUE"))
        if token := self._take("quoted"):
            return property_named(token.unquoted)
        if token := self._take("name"):
            if token.source.startswith("@") and token.source not in HEADERS:
                remedy = f"Did you mean {nearest(token.source, OWN_HEADERS)}?"
                raise fault(token.start, f"there is no header {quoted(token.source)}", remedy)
            return HEADERS.get(token.source) or property_named(token.source)
        opening = self._expect("(", "a name, a value or '('")
        self._depth += 1
        if self._depth > NESTING_MAX:
            cause = f"it passes the limit of {NESTING_MAX} levels of nesting"
            raise fault(opening.start, cause, "Use fewer parentheses.")
        term = self._or()
        self._expect(")", "an operator or ')'")
        self._depth -= 1
        return term


def _as(kind: Kind, start: Token, term: Term, remedy: str = "") -> Evaluate:
    """Return a term's evaluator, or refuse a term that can never have the type needed."""
    if term.kind in (kind, Kind.ANY):
        return term.evaluate if kind is Kind.TEXT else term.coerced
    cause = f"it has {term.kind.value} where it needs {kind.value}"
    raise fault(start.start, cause, remedy or "Write a condition such as size > 3 AND unit = 'kg'.")
