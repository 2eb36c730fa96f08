"""Messaging over HTTP, as docs/rest.md describes it. `install` lists the routes and handlers."""

from functools import partial

from aiohttp import web

from meshmq_node.gateway.gateway import Gateway
from meshmq_node.protocols.rest import webhook_validation
from meshmq_node.protocols.rest.destinations import BareTopics
from meshmq_node.protocols.rest.events import Events
from meshmq_node.protocols.rest.publish_routes import PublishRoutes
from meshmq_node.protocols.rest.pull_routes import PARAMETERS, PullRoutes
from meshmq_node.protocols.rest.waits import Waits
from meshmq_node.transport.http.web import ACCESS_TOKEN, Handler, add_strict_route

_PUBLISH_PARAMETERS = "tenant", "mandatory", ACCESS_TOKEN


def install(app: web.Application, gateway: Gateway) -> None:
    """Add the routes. Install the management API first, so its paths are not taken for topics."""
    waits = Waits()
    publishes, pulls = PublishRoutes(gateway, waits), PullRoutes(gateway, waits)
    events = Events(gateway, waits, pulls)

    async def stop(_: web.Application) -> None:
        waits.stop()
        pulls.stop()

    validate = partial(webhook_validation.validate, gateway)
    app.on_shutdown.append(stop)
    table: list[tuple[str, str, Handler, tuple[str, ...]]] = [
        ("POST", "topic|queue", publishes.publish, _PUBLISH_PARAMETERS),
        ("OPTIONS", "topic|queue", validate, _PUBLISH_PARAMETERS),
        ("POST", "pull", pulls.pull, (*PARAMETERS, "wait")),
        ("POST", "ack|nack|reject|release", pulls.settle, ("tenant",)),
        ("GET", "events/topic", events.of_topic, ("tenant", "subscription")),
        ("GET", "events/queue", events.of_queue, PARAMETERS),
    ]
    for method, verbs, handler, parameters in table:
        add_strict_route(
            app, method, rf"/{{verb:(?ai:{verbs})}}/{{rest:[\s\S]*}}", handler, parameters
        )
    app.router.register_resource(bare := BareTopics(app.router))
    add_strict_route(app, "POST", bare, publishes.publish, _PUBLISH_PARAMETERS)
    add_strict_route(app, "OPTIONS", bare, validate, _PUBLISH_PARAMETERS)
