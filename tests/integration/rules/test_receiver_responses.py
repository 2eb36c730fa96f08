"""A receiver's status decides what becomes of a post, whatever follows it."""

import asyncio
import contextlib

import pytest

from meshmq_node.rules.responses import StatusParser
from meshmq_node.statemachine.rules.parts import Receiver
from tests.support.receivers import dialled

OK = b"HTTP/1.1 200 OK\r\n"
RECORD = b"Content-Length: 2\r\n\r\n{}"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
LARGE_HEADS = {
    "a large header": b"Set-Cookie: " + b"a" * 100_000 + b"\r\n",
    "many headers": b"".join(b"X-%d: a\r\n" % n for n in range(1000)),
    "a header that is not UTF-8": b"X-Name: \xe9\xff\r\n",
}
BROKEN = {
    "a short body": (b"Content-Length: 100\r\n\r\nabc", "close"),
    "a stalled body": (b"Content-Length: 100\r\n\r\nabc", "wait"),
    "a short chunk": (CHUNKED + b"ff\r\nabc", "close"),
    "a bad chunk": (CHUNKED + b"not a size\r\n", "wait"),
    "two lengths": (b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", "wait"),
    "a bad length": (b"Content-Length: many\r\n\r\n", "wait"),
    "a header with no colon": (b"nonsense\r\n" + RECORD, "wait"),
    "a short head": (b"Content-Ty", "close"),
    "a stalled head": (b"Content-Ty", "wait"),
    "an endless head": (b"X: ", "repeat"),
}
WHOLE_OR_BROKEN = BROKEN | {
    "an endless body": (b"\r\n", "repeat"),
    "a long body": (b"Content-Length: 1\r\n\r\nabc", "wait"),
    "bad gzip": (b"Content-Encoding: gzip\r\n" + RECORD, "wait"),
    **{name: (head + RECORD, "wait") for name, head in LARGE_HEADS.items()},
}


@contextlib.asynccontextmanager
async def answering(answer, then="wait"):
    """Yields the URL of a server that writes these bytes to each request, and its connections."""

    async def serve(reader, writer):
        connections.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            late = b""  # The end of one answer, which arrives only after the next request.
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(late + answer)
                late = b"{}" if then == "stray" else b""
                while then == "repeat":
                    writer.write(b"a" * 2**16)
                    await writer.drain()
                    await asyncio.sleep(0)
                if then == "close":
                    return

    connections = []
    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", connections
        await asyncio.gather(*connections)


async def reply_to(answer, then="wait", method="POST", timeout_ms=600_000, body=b""):
    async with (
        answering(answer, then) as (url, _),
        dialled(Receiver(url=url, timeout_ms=timeout_ms)) as ask,
    ):
        return await ask(method, body)


@pytest.mark.parametrize("name", WHOLE_OR_BROKEN)
async def test_the_status_of_a_post_counts_at_once(name):
    rest, then = WHOLE_OR_BROKEN[name]
    lines = OK, b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 202\r\n", b"HTTP/1.0 400 Bad\r\n"
    replies = await asyncio.gather(*(reply_to(line + rest, then) for line in lines))
    assert [(each.status, each.problem) for each in replies] == [(200, ""), (202, ""), (400, "")]


async def test_a_record_must_be_whole_but_its_absence_need_not_be():
    async def statuses(line, timeout_ms):
        asked = (reply_to(line + rest, then, "GET", timeout_ms) for rest, then in BROKEN.values())
        return {reply.status for reply in await asyncio.gather(*asked)}

    assert await statuses(OK, 300) == {0}
    assert await statuses(b"HTTP/1.1 404 Not Found\r\n", 600_000) == {404}


@pytest.mark.parametrize("name", LARGE_HEADS)
async def test_a_record_may_have_large_headers(name):
    reply = await reply_to(OK + LARGE_HEADS[name] + RECORD, method="GET")
    assert (reply.status, reply.body) == (200, b"{}")


@pytest.mark.parametrize(
    "answer", [b"", b"HTTP/1.1 20", b"HTTP/1.1 100 Continue\r\n\r\n", b"220 mail\r\n\r\n" + OK]
)
async def test_with_no_final_status_a_post_has_failed(answer):
    reply = await reply_to(answer, "close")
    assert reply.status == 0 and "no whole answer" in reply.problem


async def test_retry_after_is_kept_though_the_body_is_cut_short():
    answer = b"HTTP/1.1 429 Busy\r\nRetry-After: 7\r\nContent-Length: 9\r\n\r\n"
    assert (await reply_to(answer, "close"))[:3] == (429, "", "7")


async def test_a_put_is_not_sent_again_because_its_answer_is_cut_short():
    async with (
        answering(OK + b"Content-Ty", "close") as (url, connections),
        dialled(Receiver(url=url)) as ask,
    ):
        assert (await ask("PUT", b"")).status == 200
        assert len(connections) == 1


@pytest.mark.parametrize(
    ("head", "statuses"),
    [
        (b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n", [204] * 4),
        (b"HTTP/1.1 204 No Content\r\n" + CHUNKED, [204] * 4),
        (OK + RECORD, [200, 0, 200, 200]),
    ],
)
async def test_stray_bytes_after_an_answer_do_not_go_on_spoiling_the_next(head, statuses):
    async with answering(head, "stray") as (url, _), dialled(Receiver(url=url)) as ask:
        assert [(await ask("POST", b"")).status for _ in statuses] == statuses


async def test_a_healthy_connection_is_used_again():
    async with answering(OK + RECORD) as (url, connections), dialled(Receiver(url=url)) as ask:
        assert [(await ask(body=b"")).status for _ in range(3)] == [200] * 3
    assert len(connections) == 1


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_head_is_read_alike_however_it_is_cut(size):
    written = b"HTTP/1.1 103 Hints\r\nX: HTTP/1.1 200 OK\r\n\r\nHTTP/1.1 503 No\nA: b\n\n"
    head, whole = StatusParser(), written + OK
    for start in range(0, len(whole), size):
        head.feed(whole[start : start + size])
    assert (head.status, head.size) == (503, len(written))
