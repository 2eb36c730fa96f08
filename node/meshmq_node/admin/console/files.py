"""Serves the console's page, scripts and styles. They hold no data, so they need no login."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from aiohttp import web

from meshmq_node.admin.console import generated
from meshmq_node.transport.http.web import route

FOLDER = Path(__file__).with_name("static")

# `mimetypes` is not used, because on some machines it gives scripts a type that browsers refuse.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


def install(app: web.Application) -> None:
    app.add_routes([route("GET", "/", _serve), route("GET", "/console/{name:.+}", _serve)])


async def _serve(request: web.Request) -> web.StreamResponse:
    name = request.match_info.get("name", "index.html")
    if name != generated.NAME and name not in _files():
        raise web.HTTPNotFound
    headers = {
        "Content-Type": f"{_TYPES[Path(name).suffix]}; charset=utf-8",
        "Content-Security-Policy": _policy(),
        "Cache-Control": "no-cache",  # The browser revalidates, so an upgrade shows at once.
        "Cross-Origin-Opener-Policy": "same-origin",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }
    # A FileResponse would use sendfile, which works only on a bare socket.
    body, tag = _content(name)
    is_cached = any(each.value == tag for each in request.if_none_match or ())
    response = (
        web.Response(status=304, headers=headers)
        if is_cached
        else web.Response(body=body, headers=headers)
    )
    response.etag = tag
    return response


@cache
def _content(name: str) -> tuple[bytes, str]:
    """Return the body and its ETag."""
    body = generated.script().encode() if name == generated.NAME else _files()[name].read_bytes()
    return body, hashlib.sha256(body).hexdigest()[:32]


@cache
def _files() -> dict[str, Path]:
    """Return the files that may be served. A request can name no file outside this list."""
    paths = (path for path in FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(FOLDER).as_posix(): path for path in paths}


@cache
def _policy() -> str:
    """Return the Content-Security-Policy. An import map must be inline, so its hash is listed."""
    page = (FOLDER / "index.html").read_text("utf-8")
    (imports,) = re.findall(r'<script type="importmap">(.*?)</script>', page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
