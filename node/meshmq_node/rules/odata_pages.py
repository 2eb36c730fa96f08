"""Joins the pages of an OData answer (versions 2 to 4), and recognises an empty answer.

This is not left to an OData client library, because such a client makes its own HTTP requests. Here
each page must be fetched by the rule's retry queue, within its memory budget, and only from the
receiver's own origin, so this module does no I/O and only says which URL comes next.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urljoin, urlsplit

from meshmq.errors import InvalidInput
from meshmq.templates.bodies import as_utf8, read_json, unusable
from meshmq_node.rules.request_templates import fixed_in_url, split_url
from meshmq_node.rules.requests import RECORD_BYTES_MAX, Reply

PAGES_MAX = 1000

# Matches the name of a next-page link. The group captures the name of an expanded collection.
_LINK_NAME = re.compile(r"__next|odata\.nextLink|([^@]*)@(?:odata\.)?nextLink")
_WRAPPERS = "d", "results", "value"
# System query options, which the specification forbids adding to a next-page link. OData 4.01 makes
# their `$` optional.
_SYSTEM_OPTION = re.compile(
    r"\$.*|apply|compute|count|(delta|skip)token|expand|filter|orderby|search|select|skip|top",
    re.IGNORECASE,
)
_ANNOTATION = re.compile(r"(value)?@.*|__.*|odata\..*", re.DOTALL)
_CONTEXTS = "@odata.context", "@context", "odata.metadata"  # Of OData 4.0, 4.01 and 3.
_NO_DATA = *_CONTEXTS, "@odata.null", "odata.null"
_FIRST_ONLY = re.compile(r"(d\.results|value)\[0\](\.\w+)*")


class Service(NamedTuple):
    """What all of a rule's lookups have in common."""

    origin: str
    # The query parameters of the receiver's URL. They are added back to a next-page link that lacks
    # them, because an API gateway may have removed some, such as its key.
    parameter_names: frozenset[str]
    wants_first_only: bool

    @classmethod
    def of(cls, receiver_url: str, select: str | None) -> Self:
        origin, rest = split_url(receiver_url)
        names = map(_name, rest.partition("?")[2].split("&"))
        own = frozenset(name for name in names if name and not _SYSTEM_OPTION.fullmatch(name))
        return cls(origin, own, bool(_FIRST_ONLY.fullmatch(select or "")))


class _Link(NamedTuple):
    collection: list[Any]  # The collection that the linked page continues.
    is_expanded: bool  # False if the collection is the page's main one, and not a nested one.
    target: str
    page_url: str
    context: str


def read(body: bytes, content_type: str | None) -> Any:
    """Parse the body of a lookup's answer as JSON. Raises InvalidInput."""
    try:
        return read_json(as_utf8(body, content_type))
    except InvalidInput as error:
        message = error.problem.message.replace("The body", "The record", 1)
        raise unusable("bad-record", message) from None


def is_empty(answer: Any) -> bool:
    """Whether the answer holds nothing but OData's wrappers and annotations."""
    while type(answer) is dict:
        own = [name for name in answer if not _ANNOTATION.fullmatch(name)]
        if len(own) != 1 or own[0] not in _WRAPPERS:
            return all(name in _NO_DATA for name in answer)
        answer = answer[own[0]]
    return answer is None or answer == []


class Pages:
    """Assembles one lookup's answer as it would be if the server had not paged any collection."""

    def __init__(self, service: Service, url: str) -> None:
        self.answer: Any = None
        self._service = service
        self._size = 0
        self._first_url = self._url = url
        self._followed: set[tuple[int, str]] = set()  # Pairs of a collection's id() and a URL.
        self._links: deque[_Link] = deque()
        self._collection: list[Any] | None = None  # The collection that the next page continues.

    def add(self, reply: Reply) -> str | None:
        """Take a page, and return the URL of the next, if any. Raises InvalidInput."""
        if reply.body is None or self._size + len(reply.body) > RECORD_BYTES_MAX:
            raise unusable("too-large", "The lookup's answer is over the limit for a record.")
        if reply.status == 204:
            page, body = None, b""
        else:
            page, body = read(reply.body, reply.content_type), reply.body
        self._size += len(body)
        entries = _entries(page)
        links = list(self._links_in(page, body))
        if self._collection is None:
            self.answer = page
        elif entries is not None:
            self._collection += entries
            if self._collection is _entries(self.answer):
                _add_annotations(page, self.answer)
            links = [
                link._replace(collection=self._collection) if link.collection is entries else link
                for link in links
            ]
        elif page is not None:
            raise unusable("bad-record", "A later page of the lookup's answer is no collection.")
        if self._service.wants_first_only and (outermost := _entries(self.answer)):
            links = [link for link in links if link.collection is not outermost]
        self._links += links
        return self._follow(self._links.popleft()) if self._links else None

    def _links_in(self, page: Any, body: bytes) -> Iterator[_Link]:
        """Remove the next-page links from a page, and yield them.

        The links are counted in the raw body first, so that the search can stop at the last one.
        Most links are at the top level, so the search rarely goes deep.
        """
        ascii_body = body.replace(b"\0", b"")  # The page may be in UTF-16.
        links_left = ascii_body.count(b'"__next"') + ascii_body.count(b'nextLink"')
        waiting = deque([page] if links_left and type(page) is dict else [])
        context = next(filter(None, map(page.get, _CONTEXTS)), "") if waiting else ""
        while links_left > 0 and waiting:
            holder = waiting.popleft()
            names = holder if type(holder) is dict else ()
            for found in list(filter(None, map(_LINK_NAME.fullmatch, names))):
                links_left -= 1
                name = found[1] or ("results" if found[0] == "__next" else "value")
                collection, target = holder.get(name), holder[found[0]]
                if type(collection) is list and type(target) is str and target:
                    del holder[found[0]]
                    is_expanded = collection is not _entries(page)
                    yield _Link(collection, is_expanded, target, self._url, str(context))
            inside = holder.values() if names is holder else holder
            waiting += (each for each in inside if type(each) in (dict, list))

    def _follow(self, link: _Link) -> str:
        if len(self._followed) + 1 >= PAGES_MAX:
            raise unusable("too-large", f"The lookup's answer has over {PAGES_MAX:,} pages.")
        try:
            path, query = self._resolve(link)
        except ValueError:
            message = "The link to the lookup's next page is malformed, or leads to another host."
            raise unusable("bad-record", message) from None
        missing_names = self._service.parameter_names - set(map(_name, query.split("&")))
        first_query = self._first_url.partition("?")[2]
        missing = (each for each in first_query.split("&") if _name(each) in missing_names)
        query = "&".join(filter(None, (query, *missing)))
        url = self._service.origin + fixed_in_url(f"{path}?{query}" if query else path)
        if (step := (id(link.collection), url)) in self._followed:
            raise unusable("bad-record", "The pages of the lookup's answer link in a circle.")
        self._followed.add(step)
        self._url, self._collection = url, link.collection
        return url

    def _resolve(self, link: _Link) -> tuple[str, str]:
        """Return a link's path and query. They are only ever sent to the receiver's own origin."""
        here, written = urlsplit(link.page_url).path, urlsplit(link.target)
        *folders, resource = here.rstrip("/").split("/")
        is_relative = not (written.netloc or written.path.startswith("/"))
        names_here = unquote(here).rstrip("/").endswith(f"/{unquote(written.path)}".rstrip("/"))
        # Servers disagree on the base of a relative link, but most name the same collection again.
        if is_relative and names_here:
            return here, written.query
        target = urlsplit(urljoin(urljoin(link.page_url, link.context), link.target))
        if split_url(f"{target.scheme}://{target.netloc}")[0] == self._service.origin:
            return target.path or "/", target.query
        # A server behind a proxy writes its own address, and perhaps its own prefix of the path.
        *its_folders, its_resource = target.path.rstrip("/").split("/")
        if unquote(its_resource) == unquote(resource) and not link.is_expanded:
            return here, target.query
        for at, folder in enumerate(folders):
            if folder and folder in its_folders:
                rest = its_folders[its_folders.index(folder) :]
                return "/".join([*folders[:at], *rest, its_resource]), target.query
        raise ValueError


def _add_annotations(page: Any, answer: Any) -> None:
    """Copy a later page's annotations into the answer.

    Only the last page has the delta link, and some servers put the count there too.
    """
    if type(page) is dict and type(answer) is dict:
        for name, each in page.items():
            if each not in (None, ""):
                answer.setdefault(name, each)
        _add_annotations(page.get("d"), answer.get("d"))


def _name(parameter: str) -> str:
    return unquote(parameter.partition("=")[0])


def _entries(page: Any) -> list[Any] | None:
    for name in _WRAPPERS:
        if type(page) is dict and name in page:
            page = page[name]
    return page if type(page) is list else None
