"""A receiver's login by OAuth's client credentials, at issuers of each kind."""

import asyncio
import base64
import time
from email.utils import formatdate
from urllib.parse import unquote, unquote_plus

import pytest
from aiohttp import web

from meshmq_node.rules.requests import delay_s
from meshmq_node.statemachine.rules.parts import OAuth, Receiver
from tests.support.receivers import dialled, serving

XSUAA_ID = "sb-1f2e!b4711|xbem-service-broker-!b2436"


@pytest.fixture
async def issuer():
    async with serving() as issuer:
        yield issuer


@pytest.fixture
async def receiver(issuer):
    def receiver(client_id="id", secret="secret"):
        return Receiver(url=hook.url, auth=OAuth(issuer.url, client_id, secret))

    async with serving() as hook:
        yield receiver


def always(status=200, headers=None, **document):
    async def answer(post):
        return web.json_response(document, status=status, headers=headers)

    return answer


def login_of(post):
    return base64.b64decode(post.headers["Authorization"].split()[1]).decode().split(":", 1)


@pytest.mark.parametrize("decode", [str, unquote, unquote_plus])
@pytest.mark.parametrize(
    ("secret", "refusals_max"),
    [("9a-b$Xy_z/w=", 0), ("a+b/c=$", 1), ("100%25 % sure", 1), ("gehéim:&", 1)],
)
async def test_a_receiver_logs_in_whether_or_not_the_issuer_decodes(
    issuer, receiver, decode, secret, refusals_max
):
    async def answer(post):
        if list(map(decode, login_of(post))) != [XSUAA_ID, secret]:
            return web.json_response({"error": "invalid_client"}, status=401)
        return web.json_response({"access_token": "t", "expires_in": 0})

    issuer.answer = answer
    async with dialled(receiver(XSUAA_ID, secret)) as ask:
        assert [(await ask()).status for _ in range(3)] == [200] * 3
    assert len(issuer.taken) == 3 and len(issuer.asked) <= 3 + refusals_max


async def test_an_issuer_that_insists_on_the_encoding_gets_it(issuer, receiver):
    async def answer(post):
        is_encoded = login_of(post) == ["a%21b", "c%24"]
        return web.json_response({"access_token": "t"}, status=200 if is_encoded else 400)

    issuer.answer = answer
    async with dialled(receiver("a!b", "c$")) as ask:
        assert (await ask()).status == 200


@pytest.mark.parametrize(
    ("life", "grants"), [("3599", 1), ("3599.5", 1), ("0", 2), ("", 1), (None, 1), ([], 1), (-1, 1)]
)
async def test_a_tokens_life_may_be_written_in_any_way(issuer, receiver, life, grants):
    issuer.answer = always(access_token="t", expires_in=life)
    async with dialled(receiver()) as ask:
        assert [(await ask()).status for _ in range(2)] == [200] * 2
    assert len(issuer.asked) == grants


@pytest.mark.parametrize(
    ("status", "document", "shown"),
    [
        (400, {"error": "invalid_scope"}, "answered 400, with the error 'invalid_scope'"),
        (200, {"error": "no"}, "gave no access_token, with the error 'no'"),
        (500, {"error": {"code": 1}}, "answered 500"),
        (
            401,
            {"error": "invalid_client", "error_description": "a+b or a%2Bb\r\n\x1b[2J"},
            r"answered 401, with the error 'invalid_client: (secret) or (secret)\r\n\x1b[2J'",
        ),
        (401, {"error": "e" * 9999}, f"answered 401, with the error '{'e' * 240}'"),
    ],
    ids=range(5),
)
async def test_the_issuers_error_is_shown_safely(issuer, receiver, status, document, shown):
    issuer.answer = always(status, **document)
    async with dialled(receiver(secret="a+b")) as ask:
        assert (await ask())[:2] == (0, f"could not be logged in to: its token_url {shown}")


@pytest.mark.parametrize(("asked", "wait_s"), [("600", 600), ("date", 600), ("9" * 30, 3600)])
async def test_the_issuers_retry_after_holds_back_every_request(issuer, receiver, asked, wait_s):
    header = formatdate(time.time() + wait_s, usegmt=True) if asked == "date" else asked
    issuer.answer = always(429, {"Retry-After": header})
    async with dialled(receiver(XSUAA_ID)) as ask:
        replies = [*await asyncio.gather(ask(), ask()), await ask()]
    assert len(issuer.asked) == 1
    for reply in replies:
        assert wait_s - 60 < delay_s(Receiver(), 1, reply.retry_after, 0) <= wait_s


async def test_requests_that_wait_together_share_one_failed_login(issuer, receiver):
    issuer.answer = always(401)
    async with dialled(receiver()) as ask:
        await asyncio.gather(*(ask() for _ in range(8)))
        assert len(issuer.asked) == 1
        issuer.answer = always(access_token="t")
        assert (await ask()).status == 200
