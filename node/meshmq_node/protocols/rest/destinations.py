"""Decides which topic a request's path names, if it names one.

Solace takes any path as a topic, because its port serves nothing else. Our port also serves the
management API, where a misspelt call that became a message would get a 200 and change nothing.
"""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from aiohttp import web

from meshmq_node.protocols.rest.pull import RECEIPT
from meshmq_node.transport.http import message_headers
from meshmq_node.transport.http.web import path_after

_PUBLISHING = "topic", "queue"
_CONSUMING = "pull", "ack", "nack", "reject", "release"
_OWN_FOLDERS = "api", "semp", "console", *_PUBLISHING, *_CONSUMING
_OWN_PAGES = "healthz", "readyz", "metrics", "session", "mqtt", "amqp"
_SEMP_PARTS = "config", "monitor", "action"
_VERSION = re.compile(r"v\d+")
_LEVELS_EXAMINED = 12


def topic_of(request: web.Request) -> str:
    """Raises InvalidInput."""
    verb = request.match_info.get("verb")
    return message_headers.topic_at(verb or "topic", path_after(request, 1 if verb else 0))


class MistypedCalls:
    """Tells a misspelt API call from a topic."""

    def __init__(self, routes: Iterable[tuple[str, str]]) -> None:
        """`routes` are the API's methods and paths, with `{…}` for each name in a path."""
        shapes = [(method, path.lower().split("/")[3:]) for method, path in routes]
        self._collections = {levels[0] for _, levels in shapes}
        self._posts_by_length: dict[int, list[list[str]]] = {}
        for method, levels in shapes:
            if method == "POST":
                self._posts_by_length.setdefault(len(levels), []).append(levels)

    def is_call(self, raw_path: str, *, has_body: bool) -> bool:
        parts = raw_path.lstrip("/").split("/", _LEVELS_EXAMINED)
        written = [level for part in parts for level in unquote(part).split("/") if level]
        levels = [level.strip().lower() for level in written]
        if not levels or levels[0] in _OWN_FOLDERS:
            return True
        first = levels[0]
        if len(levels) == 1 and first in _OWN_PAGES:
            return True
        if first == "events" and levels[1:2] in (["topic"], ["queue"]):
            return True
        if _is_near(first, _PUBLISHING) or RECEIPT.fullmatch(levels[-1]):
            return True
        # Words such as "rack" and "poll" start real topics, but those have a body to publish.
        if _is_near(first, _CONSUMING) and (not has_body or _is_verb_and_name(written)):
            return True
        return self._is_management(levels)

    def _is_management(self, levels: list[str]) -> bool:
        """Detect a management call that lacks its prefix, has a proxy's prefix, or has a typo."""
        for at in range(min(len(levels), 5)):
            before, call = levels[:at], levels[at:]
            has_version = bool(before) and bool(_VERSION.fullmatch(before[-1]))
            posts = self._posts_by_length.get(len(call), ())
            if (has_version or not before) and any(_fits(call, each) for each in posts):
                return True
            if has_version and at > 1 and self._is_under_root(before[-2], call[0]):
                return True
            if at == 1 and before[0][:-1] == "api" and call[0] in self._collections:
                return True
            if call[0] == "msgvpns" or (at == 1 and has_version and call[0] in self._collections):
                return True
        return bool(re.fullmatch(r"(api|semp)[\W_]?v\d+", levels[0]))

    def _is_under_root(self, root: str, first: str) -> bool:
        """Whether the levels on each side of a version look like the API's or SEMP's."""
        is_api = root != "app" and _is_near(root, ["api"])  # Many real topics start app/v1.
        if is_api and _is_near(first, self._collections):
            return True
        return _is_near(root, ["semp"]) and _is_near(first, _SEMP_PARTS)


def _is_verb_and_name(written: list[str]) -> bool:
    return len(written) == 2 and written[0].isupper()


def _fits(levels: Sequence[str], shape: Sequence[str]) -> bool:
    return all(
        wanted.startswith("{") or _is_near(level, [wanted])
        for level, wanted in zip(levels, shape, strict=True)
    )


def _is_near(word: str, known: Iterable[str]) -> bool:
    """Whether the word is one of the known words, or is one typing mistake away from one."""
    return any(_is_one_typo(word, each) for each in known if abs(len(word) - len(each)) <= 1)


def _is_one_typo(one: str, other: str) -> bool:
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    is_swap = one[:2] == other[1::-1] and one[2:] == other[2:]
    return is_swap or one[1:] in (other, other[1:]) or one == other[1:]


class BareTopics(web.DynamicResource):
    """Takes as a topic any path that no other route matches.

    A misspelt call gets its 404 or 405.
    """

    def __init__(self, router: web.UrlDispatcher) -> None:
        super().__init__(r"/{rest:[\s\S]*}")
        paths = (
            (each.method, each.resource.canonical) for each in router.routes() if each.resource
        )
        self._mistyped_calls = MistypedCalls(
            each for each in paths if each[1].startswith("/api/v1/")
        )

    async def resolve(
        self, request: web.Request
    ) -> tuple[web.UrlMappingMatchInfo | None, set[str]]:
        has_body = request.body_exists or request.method == "OPTIONS"
        if request.method not in ("POST", "OPTIONS") or self._mistyped_calls.is_call(
            request.rel_url.raw_path, has_body=has_body
        ):
            return None, set()
        return await super().resolve(request)
