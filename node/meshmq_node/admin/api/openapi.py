"""The OpenAPI document of /api/v1, made from its routes and from the types that they use."""

import json
import re
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from meshmq.version import __version__
from meshmq_node.admin.api import preconditions
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import Parameter
from meshmq_node.admin.api.schemas import Endpoint, Error, Queue
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.management import Document
from meshmq_node.statemachine.formats import structures_in
from meshmq_node.statemachine.settings import QUEUE_SETTINGS, QueueChanges

_TENANT = Parameter("tenant", "The tenant to act in, if it is not the login's.")
_TYPES = {str: "string", int: "integer", bool: "boolean"}
_SCHEMAS = "#/components/schemas/"
_WITH_UNITS = {"_bytes": 'A size, such as "400MB".', "_ms": 'A duration, such as "30s".'}
_PRECONDITIONS = {
    "If-Match": "Make the change only if the object still has this ETag or, with *, if it exists.",
    "If-None-Match": "With *, make the change only if the object does not exist.",
}
_ETAG = {"description": "It changes with the settings alone.", "schema": {"type": "string"}}
_DESCRIPTION = (
    "Every node serves every route. In a name, write '/' as %2F and '#' as %23. A body may have "
    f"{request_bodies.BYTES_MAX // 2**20} MiB and {request_bodies.LEVELS_MAX} levels. Keys that "
    "only an answer has are ignored in a request, so an answer can be edited and sent back."
)


def described(routes: list[Route]) -> list[Route]:
    """Return these routes, and one more that serves the document for them all."""

    async def answer(call: Call) -> Document:
        return made()

    every = [*routes, Route("GET", "openapi.json", answer, "Describe this API")]
    made = cache(lambda: document(every))
    return every


def document(routes: list[Route]) -> Document:
    bodies = [route.body for route in routes if route.body is not None]
    types = list(dict.fromkeys([Error, *bodies, *(route.returns for route in routes)]))
    with_queue_settings = _structs_with_queue_settings(types)
    types = list(dict.fromkeys([*types, *with_queue_settings]))
    made, components = msgspec.json.schema_components(types, ref_template=_SCHEMAS + "{name}")
    schemas = dict(zip(types, made, strict=True))
    _allow_units([schemas[body] for body in bodies], components, set())
    for struct in with_queue_settings:
        component = components[schemas[struct]["$ref"].removeprefix(_SCHEMAS)]
        _describe_queue_settings(component["properties"], is_answer=struct in (Queue, Endpoint))
    paths: dict[str, Document] = {}
    for route in routes:
        path, names = _template(route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, names, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "MeshMQ", "version": __version__, "description": _DESCRIPTION},
        "servers": [{"url": "/api/v1"}],
        "security": [{"password": []}, {"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "password": {"type": "http", "scheme": "basic"},
                "token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"},
            },
        },
    }


def _structs_with_queue_settings(types: list[Any]) -> list[type]:
    found = (each.cls for shape in inspect.multi_type_info(types) for each in structures_in(shape))
    return [
        struct
        for struct in dict.fromkeys(found)
        if struct in (Queue, Endpoint) or issubclass(struct, QueueChanges)
    ]


def _describe_queue_settings(properties: Document, *, is_answer: bool) -> None:
    """Add each setting's help and default to the properties of a schema.

    A request's schema gives the default only in words. A generated client would send a `default`
    with every PATCH, and so would reset the settings that its caller left out.
    """
    for declared in QUEUE_SETTINGS:
        if declared.name in properties:  # A topic endpoint's answer has no `subscriptions`.
            default = json.dumps(declared.default)
            description = f"{declared.description('null')} A new queue has {default}."
            added = {"default": json.loads(default)} if is_answer else {}
            properties[declared.name] |= {"description": description, **added}


def _template(path: str) -> tuple[str, list[str]]:
    """Return the OpenAPI path and its parameters, each named after the level before it."""
    levels, names = path.split("/"), []
    for at, level in enumerate(levels):
        if level in ("*", "**"):
            name = re.sub(r"\W", "_", levels[at - 1]).removesuffix("s")
            names.append("topic" if level == "**" else name)
            levels[at] = f"{{{names[-1]}}}"
    return "/" + "/".join(levels), names


def _operation(route: Route, path: str, names: list[str], schemas: dict[Any, Any]) -> Document:
    text = {"type": "string", "minLength": 1}
    content: Document = {"application/json": {"schema": schemas[route.returns]}}
    if route.returns is bytes:
        content = {"application/octet-stream": {}}
    for parameter in route.parameters:
        others = parameter.choices if (parameter.name, route.method) == ("format", "GET") else ()
        content |= {f"application/{each}": {} for each in others if each != "json"}
    error = {"application/json": {"schema": schemas[Error]}}
    operation: Document = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
        "summary": route.summary,
        "tags": [route.path.partition("/")[0]],
        "parameters": [
            *({"name": name, "in": "path", "required": True, "schema": text} for name in names),
            *map(_parameter, (*route.parameters, _TENANT)),
        ],
        "responses": {
            "200": {"description": "It was done.", "content": content},
            "4XX": {"description": "It was refused, and nothing was changed.", "content": error},
            "503": {"description": "It cannot be done now. Nothing was changed.", "content": error},
            "504": {"description": "It may or may not have been done.", "content": error},
        },
    }
    if route.body is not None:
        operation["requestBody"] = {
            "content": {"application/json": {"schema": schemas[route.body]}}
        }
    if preconditions.is_tagged(route.path):
        _add_entity_tags(operation, route.method, error)
    return operation


def _add_entity_tags(operation: Document, method: str, error: Document) -> None:
    if method != "DELETE":
        operation["responses"]["200"]["headers"] = {"ETag": _ETAG}
    if method != "GET":
        schema = {"type": "string", "pattern": r'^(\*|"[!#-~]*"(, "[!#-~]*")*)$'}
        operation["parameters"] += (
            {"name": name, "in": "header", "description": summary, "schema": schema}
            for name, summary in _PRECONDITIONS.items()
        )
        failed = {"description": "A precondition failed. Nothing was changed.", "content": error}
        operation["responses"]["412"] = failed


def _parameter(parameter: Parameter) -> Document:
    schema: Document = {"type": _TYPES[parameter.kind]}
    if parameter.choices:
        schema["enum"] = [*parameter.choices, ""]
    if parameter.kind is int:
        schema |= {"minimum": parameter.minimum, "maximum": parameter.maximum}
    return {
        "name": parameter.name,
        "in": "query",
        "description": parameter.summary,
        "schema": schema,
    }


def _allow_units(schema: object, components: Document, seen: set[str]) -> None:
    """Widen the schemas of requests, which may give a size, a duration or a time as text."""
    if isinstance(schema, list):
        for each in schema:
            _allow_units(each, components, seen)
    if not isinstance(schema, dict):
        return
    if isinstance(name := schema.get("$ref"), str) and name not in seen:
        seen.add(name)
        _allow_units(components[name.removeprefix(_SCHEMAS)], components, seen)
    _allow_units(list(schema.values()), components, seen)
    for key, each in (properties := schema.get("properties", {})).items():
        if key.endswith("_time"):
            properties[key] = {"type": ["string", "null"], "format": "date-time"}
        for suffix, description in _WITH_UNITS.items():
            if key.endswith(suffix):
                properties[key] = {"anyOf": [each, {"type": "string", "description": description}]}
