"""The console's /session route: POST logs in, GET reports the state, and DELETE logs out."""

from urllib.parse import quote

from aiohttp import web

from meshmq.errors import MeshMQError, invalid
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.bearer import token_in
from meshmq_node.gateway.security.login import Login
from meshmq_node.transport import tls
from meshmq_node.transport.http import auth
from meshmq_node.transport.http.cookies import TOKEN_PREFIX, VALUE_CHARACTERS_MAX, Cookies
from meshmq_node.transport.http.web import is_console, json_response, route


def install(app: web.Application, gateway: Gateway, cookies: Cookies) -> None:
    # A script cannot remove the HttpOnly session cookie. If no node answers a logout, the page sets
    # this second cookie instead, and the session is ended at the next request to this route.
    logout_cookie = f"{cookies.name}~logged-out"

    def forget(request: web.Request, response: web.Response) -> None:
        for name in {cookies.name} | request.cookies.keys() & cookies.part_names:
            response.del_cookie(name)

    async def show(request: web.Request) -> web.Response:
        has_cookie = cookies.name in request.cookies and is_console(request)
        is_live = cookies.name in request.cookies and logout_cookie not in request.cookies
        login = await login_of(request) if is_live else None
        other = None
        if is_live and login is None and request.query.get("tenant"):
            # A URL that names another tenant must not end the session, which other tabs still use.
            other = await login_of(request.clone(rel_url=request.rel_url.with_query(None)))
        needs_none = gateway.authenticator.admits_anonymous or tls.certificate_name(
            request.transport
        )
        document: dict[str, object] = {"active": False, "needs_login": not needs_none}
        if login is not None:
            document = {"active": True, "needs_login": False, "logout_cookie": logout_cookie}
        elif other is not None:
            elsewhere = {"user": other.user, "tenant": other.tenant}
            document |= {"needs_login": True, "elsewhere": elsewhere}
        response = json_response(document)
        if has_cookie and not (login or other):
            forget(request, response)
        if logout_cookie in request.cookies and is_console(request):
            response.del_cookie(logout_cookie)
        return response

    async def login_of(request: web.Request) -> Login | None:
        try:
            login = await auth.log_in(gateway, cookies, request)
        except MeshMQError as error:
            if error.code != "login-failed":
                raise
            return None
        return login if login.user and gateway.access.lapse(login) is None else None

    async def start(request: web.Request) -> web.Response:
        # Otherwise a cookie could renew itself for ever.
        if "Authorization" not in request.headers:
            raise invalid("header", "The request has no Authorization.", "Send Basic or Bearer.")
        login = await auth.log_in(gateway, cookies, request)
        if problem := gateway.access.lapse(login):
            raise MeshMQError(problem)
        response = json_response({"user": login.user or None, "tenant": login.tenant})
        if logout_cookie in request.cookies:
            response.del_cookie(logout_cookie)
        if login.method == "password":
            value = cookies.sign(login)
        elif login.method == "token":
            token = token_in(auth.credentials(request).password) or ""
            value = f"{TOKEN_PREFIX}{login.tenant}:{quote(token)}"
        else:
            forget(request, response)
            return response
        if len(value) > VALUE_CHARACTERS_MAX:
            message = (
                f"The console takes a token of about {VALUE_CHARACTERS_MAX:,} characters at most."
            )
            raise invalid("header", message, "Ask its issuer for fewer claims.")
        is_secure = request.secure or request.headers.get("Origin", "").startswith("https:")
        forget(request, response)  # The previous session's token may have used more cookies.
        for name, part in cookies.split(value).items():
            response.set_cookie(name, part, httponly=True, samesite="Strict", secure=is_secure)
        return response

    async def end(request: web.Request) -> web.Response:
        response = json_response({})
        forget(request, response)
        if logout_cookie in request.cookies:
            response.del_cookie(logout_cookie)
        return response

    handlers = {"GET": show, "POST": start, "DELETE": end}
    app.add_routes([route(method, "/session", handler) for method, handler in handlers.items()])
