"""Messaging over HTTP, as docs/rest.md describes it."""

from aiohttp import web

from node.gateway import Gateway
from node.protocols.rest.events import Events
from node.protocols.rest.publishing import Publishing
from node.protocols.rest.pulling import PARAMETERS, Pulling
from node.protocols.rest.waits import Waits
from node.web import Handler, add_strict_route


def install(app: web.Application, gateway: Gateway) -> None:
    waits = Waits()
    publishing, pulling = Publishing(gateway, waits), Pulling(gateway, waits)
    events = Events(gateway, waits, pulling)

    async def stop(_: web.Application) -> None:
        waits.stop()
        pulling.stop()

    app.on_shutdown.append(stop)
    table: list[tuple[str, str, Handler, tuple[str, ...]]] = [
        ("POST", "topic|queue", publishing.publish, ("tenant", "mandatory")),
        ("POST", "pull", pulling.pull, (*PARAMETERS, "wait")),
        ("POST", "ack|nack|reject|release", pulling.settle, ("tenant",)),
        ("GET", "events/topic", events.of_topic, ("tenant", "subscription")),
        ("GET", "events/queue", events.of_queue, PARAMETERS),
    ]
    for method, verbs, handler, parameters in table:
        add_strict_route(
            app, method, rf"/{{verb:(?ai:{verbs})}}/{{rest:[\s\S]*}}", handler, parameters
        )
