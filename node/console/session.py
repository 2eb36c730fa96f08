"""/session: trades credentials for a cookie, says whether one is needed, and takes it back."""

from urllib.parse import quote

from aiohttp import web

from meshmq.errors import MeshMQError, invalid
from node import guard, tls
from node.gateway import Gateway
from node.security.bearer import token_in
from node.security.cookies import TOKEN_PREFIX, Cookies
from node.web import is_console, json_response, route

_COOKIE_CHARACTERS_MAX = 4000  # Browsers drop a longer one in silence.


def install(app: web.Application, gateway: Gateway, cookies: Cookies) -> None:
    async def show(request: web.Request) -> web.Response:
        has_session = cookies.name in request.cookies and await holds(request)
        needs_none = gateway.logins.admits_anonymous or tls.certificate_name(request.transport)
        response = json_response(
            {"active": has_session, "needs_login": not (has_session or needs_none)}
        )
        if cookies.name in request.cookies and not has_session and is_console(request):
            response.del_cookie(cookies.name)
        return response

    async def holds(request: web.Request) -> bool:
        try:
            login = await guard.log_in(gateway, cookies, request)
        except MeshMQError as error:
            if error.code != "login-failed":
                raise
            return False
        return bool(login.user) and gateway.access.lapse(login) is None

    async def start(request: web.Request) -> web.Response:
        if "Authorization" not in request.headers:  # Else a cookie could renew itself for ever.
            raise invalid("header", "The request has no Authorization.", "Send Basic or Bearer.")
        login = await guard.log_in(gateway, cookies, request)
        if problem := gateway.access.lapse(login):
            raise MeshMQError(problem)
        response = json_response({"user": login.user or None, "tenant": login.tenant})
        if login.method == "password":
            value = cookies.seal(login)
        elif login.method == "token":
            token = token_in(guard.credentials(request).password) or ""
            value = f"{TOKEN_PREFIX}{login.tenant}:{quote(token)}"
        else:
            response.del_cookie(cookies.name)
            return response
        if len(value) > _COOKIE_CHARACTERS_MAX:
            raise invalid("header", "The token is too long for a cookie.", "Ask for fewer claims.")
        is_secure = request.secure or request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(cookies.name, value, httponly=True, samesite="Strict", secure=is_secure)
        return response

    async def end(request: web.Request) -> web.Response:
        response = json_response({})
        response.del_cookie(cookies.name)
        return response

    handlers = {"GET": show, "POST": start, "DELETE": end}
    app.add_routes([route(method, "/session", handler) for method, handler in handlers.items()])
