"""Builds the `data`, `links` and `collections` of SEMP's responses."""

from collections.abc import Mapping
from urllib.parse import quote

from meshmq_node.admin.semp import queries
from meshmq_node.admin.semp.attributes import THRESHOLD_PARTS, Values
from meshmq_node.admin.semp.kinds import Kind, ObjectRef

# The most objects that one page examines, so that a selective `where` cannot read everything.
_EXAMINED_MAX = 1000


def children_of(kind: Kind, api: str) -> list[Kind]:
    return [each for each in kind.children if api in each.apis]


def _path_of(ref: ObjectRef) -> str:
    if ref.above is None:
        return ""
    safe = "," if len(ref.kind.keys) > 1 else ""
    name = f"/{quote(ref.name, safe=safe)}" if ref.kind.keys else ""
    return f"{_path_of(ref.above)}/{ref.kind.collection}{name}"


class View:
    """How one request shows the objects of one collection."""

    def __init__(self, parent: ObjectRef, kind: Kind, query: Mapping[str, str], base: str) -> None:
        """Raises InvalidInput for a bad query, so construct the view before changing anything."""
        self._parent, self._kind, self._query, self._base = parent, kind, query, base
        self._is_monitor = parent.api == "monitor"
        self._children = children_of(kind, parent.api)
        known = {*parent.identity, *kind.keys}
        for name, attribute in kind.attributes.items() if parent.api != "action" else ():
            if isinstance(attribute.default, dict):
                known |= {f"{name}.{inner}" for inner in THRESHOLD_PARTS}
            elif not attribute.is_secret:
                known.add(name)
        if self._is_monitor:
            known |= {
                *kind.monitor_attributes,
                *(f"{each.collection}.count" for each in self._children),
            }
        self._selection = queries.Selection(
            query.get("select"), known, is_strict=not self._is_monitor
        )
        self._conditions = queries.Conditions(query.get("where", ""), known)

    def one(self, ref: ObjectRef, values: Values) -> Values:
        return self._shown(ref, *self._whole(ref, values))

    async def page(self) -> tuple[Values, Values]:
        """Return the page, and its `meta`: the count, and a cursor if more may follow."""
        parent, kind = self._parent, self._kind
        count, last = queries.count_in(self._query), queries.name_before(self._query)
        rows, has_more = await kind.page(parent, last, _EXAMINED_MAX if self._conditions else count)
        shown: list[Values] = []
        for name, values in rows:
            ref = parent.inside(kind, name)
            data, counts = self._whole(ref, await ref.values() if values is None else values)
            if self._conditions.hold(data | counts):
                if len(shown) == count:
                    has_more = True
                    break
                shown.append(self._shown(ref, data, counts))
            last = name
        parts = ("data", "collections", "links") if self._is_monitor else ("data", "links")
        meta: Values = {} if self._conditions else {"count": kind.count(parent)}
        if has_more:
            meta["paging"] = {"cursorQuery": queries.cursor_after(last)}
        return {part: [each[part] for each in shown] for part in parts}, meta

    def _whole(self, ref: ObjectRef, values: Values) -> tuple[Values, Values]:
        values = values | {
            name: each.value for name, each in self._kind.effective_values(ref).items()
        }
        if not self._is_monitor:
            return ref.identity | values, {}
        counts = {
            each.collection: {"count": each.count(ref)}
            for each in self._children
            if self._conditions or f"{each.collection}.count" in self._selection
        }
        return ref.identity | values | self._kind.monitor_values(ref), counts

    def _shown(self, ref: ObjectRef, data: Values, counts: Values) -> Values:
        """Apply `select`. Secrets and hidden attributes are not selectable, so they never show."""
        uri = self._base + _path_of(ref)
        links = {f"{each.collection}Uri": f"{uri}/{each.collection}" for each in self._children}
        shown = {"data": dict(sorted(self._selection.of(data).items()))}
        if self._is_monitor:
            shown["collections"] = self._selection.of(counts)
        return shown | {"links": links | {"uri": uri}}
