"""Makes HTTP requests share the event loop and the memory budget like any other client's work."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from meshmq.errors import MeshMQError, Problem, invalid
from meshmq_node.base.memory import NO_MEMORY
from meshmq_node.transport.throttle import Throttle, throttle_of
from meshmq_node.transport.throttles import NO_FILES

# These estimates decide how many requests a turn of the event loop takes, and so how many can share
# a log entry.
READ_COST_S = 0.00006  # The cost of starting a request's handler, which follows the read.
PUBLISH_COST_S = 0.00004
REQUEST_COST_S = 0.0004  # The cost of any other request.

_THROTTLE = web.RequestKey("throttle", Throttle)
_HEALTH_PATHS = "/healthz", "/readyz", "/metrics"
_PARAMETERS_MAX = 1000
_MEMORY_WAIT_S_MAX = 120.0
_LARGE_ANSWER_BYTES = 2**18

_GONE = Problem("client-gone", "The client has closed its side of the connection.")


@web.middleware
async def limits(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Put this inside the middleware that turns errors into answers."""
    if (transport := request.transport) is None:
        raise MeshMQError(_GONE)
    throttle = request[_THROTTLE] = throttle_of(transport)
    if throttle.is_spare and request.path not in _HEALTH_PATHS:
        raise MeshMQError(Problem("overloaded", NO_FILES.message, NO_FILES.remedy))
    if request.rel_url.raw_query_string.count("&") >= _PARAMETERS_MAX:
        raise invalid("request", f"A URL may have {_PARAMETERS_MAX:,} parameters at most.")
    try:
        response = await handler(request)
    finally:
        release_body(request)
    is_repeatable = request.method == "GET" and request.path not in _HEALTH_PATHS
    if is_repeatable and _is_large(response) and throttle.output.room <= 0:
        raise MeshMQError(NO_MEMORY)
    return response


def _is_large(response: web.StreamResponse) -> bool:
    return (response.content_length or 0) > _LARGE_ANSWER_BYTES and not response.prepared


def throttle_for(request: web.Request) -> Throttle:
    return request[_THROTTLE]


async def wait_for_scheduler(request: web.Request, cost_s: float = REQUEST_COST_S) -> None:
    """Wait until the request's tenant may use `cost_s` seconds of the event loop."""
    throttle = throttle_for(request)
    reads = throttle.throttles.reads
    if reads.has_time:
        reads.charge(cost_s)
        return
    turn = asyncio.Event()

    def begin() -> None:
        reads.charge(cost_s)
        turn.set()

    reads.run(throttle.tenant, begin, cost_s)
    await turn.wait()


async def reserve_body(request: web.Request, held: int, wanted: int) -> None:
    """Wait for memory for a body, held until the request is answered. Raises MeshMQError."""
    throttle = throttle_for(request)
    if throttle.reserve(held, wanted):
        return
    granted = asyncio.Event()
    throttle.on_granted = granted.set
    try:
        async with asyncio.timeout(_MEMORY_WAIT_S_MAX):
            await granted.wait()
    except TimeoutError:
        raise MeshMQError(NO_MEMORY) from None
    finally:
        throttle.on_granted = None


def release_body(request: web.Request) -> None:
    throttle_for(request).reserve(0, 0)
