"""When an HTTP connection's login is given again without a check, and when it is not."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

from meshmq.errors import MeshMQError
from meshmq_node.gateway.security.login import LOGIN_FAILED, Login
from meshmq_node.transport.http import recent_logins
from meshmq_node.transport.http.recent_logins import RecentLogins

ALICE = Login("default", "alice", "http", "alice", method="password")
LOGINS = {"right": ALICE, "token": Login("default", "bob", "http", "bob", method="token")}


def request(authorization, on=None, path="/x", **headers):
    connection = {} if on is None else {"protocol": on.protocol}
    headers["Authorization"] = authorization
    return make_mocked_request("POST", path, headers, **connection)


async def log_in(request):
    await asyncio.sleep(0)
    if (login := LOGINS.get(request.headers["Authorization"])) is None:
        raise MeshMQError(LOGIN_FAILED)
    return login


@pytest.fixture
def authenticator():
    return SimpleNamespace(version=1)


@pytest.fixture
def recent(authenticator, monkeypatch):
    monkeypatch.setattr(recent_logins, "is_publishing", lambda request: request.path == "/x")
    return RecentLogins(authenticator, log_in)


async def test_a_login_is_reused_only_for_the_same_credentials_on_the_same_connection(recent):
    await recent.check(first := request("right"))
    assert recent.find(request("right", first)) is ALICE
    for other in (
        request("right"),
        request("wrong", first),
        request("right", first, "/x?tenant=other"),
        request("right", first, "/api/v1/site"),
        request("right", first, **{"X-Requested-With": "MeshMQ"}),
    ):
        assert recent.find(other) is None


async def test_a_token_is_checked_every_time(recent):
    await recent.check(first := request("token"))
    assert recent.find(first) is None


async def test_a_change_of_users_ends_reuse_even_if_it_comes_during_a_check(recent, authenticator):
    await recent.check(first := request("right"))
    checking = asyncio.create_task(recent.check(second := request("right")))
    await asyncio.sleep(0)
    authenticator.version += 1
    assert recent.find(first) is None
    await checking
    assert (recent.find(first), recent.find(second)) == (None, None)


async def test_nothing_is_reused_during_or_just_after_a_wrong_password(recent):
    await recent.check(first := request("right"))
    guess = asyncio.create_task(recent.check(request("wrong")))
    await asyncio.sleep(0)
    assert recent.find(first) is None
    with pytest.raises(MeshMQError):
        await guess
    assert recent.find(first) is None
