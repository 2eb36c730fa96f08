"""A rule that looks up paged records in an OData service, on a real node."""

import pytest
from aiohttp import web

from tests.support import receivers
from tests.support.receivers import dead_letters, posting, rule_reaches, send

server = receivers.server


def v2(entries, link=None):
    return {"d": {"results": entries} | ({"__next": link} if link else {})}


@pytest.mark.asyncio(loop_scope="module")
async def test_a_rule_posts_whole_records_in_order(us, name, server):
    failures = [web.Response(status=503)]

    async def answer(post):
        if post.method == "POST":
            return None
        key, _, page = post.target.removeprefix("/Items?key=").partition("&page=")
        if key == "none":
            return web.Response(status=204)
        if page == "1" and failures:
            return failures.pop()
        number = int(page or 0)
        link = f"{other.url}/Items?key={key}&page={number + 1}" if number + 1 < int(key) else None
        return web.json_response(v2([number] if int(key) else [], link))

    server.answer = answer
    lookup = {"receiver": name, "path": "/Items?key=${value:key}", "select": "d"}
    async with receivers.serving() as other:
        await posting(
            us, name, server.url, {"lookup": lookup}, auth={"type": "bearer", "token": "t"}
        )
        await send(us, name, *({"key": key} for key in (3, 0, 1, "none", 2)))
        await rule_reaches(us, name, posted=3, dead_lettered=2, depth=0)
        assert other.asked == []
    posted = [post.json["results"] for post in server.taken if post.method == "POST"]
    assert posted == [[0, 1, 2], [0], [0, 1]]
    assert {post.headers["Authorization"] for post in server.asked} == {"Bearer t"}
    assert [reason for reason, _ in await dead_letters(us, name)] == ["record-not-found"] * 2
