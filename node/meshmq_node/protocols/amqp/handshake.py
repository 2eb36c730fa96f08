"""The handshake before an AMQP open: the protocol headers, and SASL (part 5 of the standard)."""

from collections.abc import Callable

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.wire import PASSING_LOGIN_CODES
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.login import LOGIN_FAILED, Credentials, Login
from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp.conditions import unsupported, violation
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.frames import AMQP_HEADER, SASL_HEADER
from meshmq_node.protocols.amqp.performatives import (
    SaslChallenge,
    SaslInit,
    SaslMechanisms,
    SaslOutcome,
    SaslResponse,
)
from meshmq_node.transport.protocol_handler import ClientSocket

_OK, _WRONG_CREDENTIALS, _PERMANENT_FAULT, _TEMPORARY_FAULT = 0, 1, 3, 4
_TENANT_PREFIX = "vhost:"
_OLDER_VERSIONS = {
    b"AMQP\x01\x01\x08\x00": "0-8",
    b"AMQP\x01\x01\x00\x0a": "0-10",
}


def tenant_in(hostname: str) -> str:
    return hostname.removeprefix(_TENANT_PREFIX) if hostname.startswith(_TENANT_PREFIX) else ""


class Handshake:
    def __init__(
        self, gateway: Gateway, socket: ClientSocket, on_checked: Callable[[Problem | None], None]
    ) -> None:
        """`on_checked` is called after a password check, with the problem if it was wrong."""
        self._user = self._password = self._tenant = ""
        self._on_checked = on_checked
        self._is_waiting = False
        self.is_done = False  # Both ends have sent AMQP's own header.
        self.deferred_problem: Problem | None = (
            # A temporary failure to check the password, which is reported in answer to the open.
            None
        )
        self._gateway = gateway
        self._socket = socket
        # The next SASL frame, or None while a protocol header is expected.
        self._expected: type[Composite] | None = None
        self._has_passed_sasl = False

    def advance(self, reader: frames.Reader) -> None:
        """Go as far as the input allows. After a MeshMQError, call `refuse`."""
        while not (self.is_done or self._is_waiting):
            if self._expected is None:
                if (header := reader.take_header()) is None:
                    return
                self._answer_header(header)
            elif (frame := reader.take()) is None:
                return
            elif frame.type != frames.SASL or type(frame.body) is not self._expected:
                raise violation("illegal-state", "A frame came out of turn during SASL.")
            elif isinstance(frame.body, SaslInit):
                self._begin(frame.body)
            elif isinstance(frame.body, SaslResponse):
                self._check_plain(frame.body.response)

    def refuse(self, problem: Problem, *, retry: bool) -> None:
        """Refuse with a SASL code or the header to use, as no reason can precede the open."""
        if self._expected is not None:
            fault = _TEMPORARY_FAULT if retry else _PERMANENT_FAULT
            is_login = problem.code == LOGIN_FAILED.code
            self._send(SaslOutcome(_WRONG_CREDENTIALS if is_login else fault))
        else:
            is_free = self._has_passed_sasl or not self._needs_password()
            self._socket.write(AMQP_HEADER if is_free else SASL_HEADER)

    def _answer_header(self, header: bytes) -> None:
        if header == SASL_HEADER and not self._has_passed_sasl:
            self._socket.write(SASL_HEADER)
            self._send(SaslMechanisms(self._mechanisms()))
            self._expected = SaslInit
        elif header != AMQP_HEADER:
            raise _wrong_protocol(header)
        elif self._has_passed_sasl or not self._needs_password():
            self._socket.write(AMQP_HEADER)
            self.is_done = True
        else:
            raise MeshMQError(LOGIN_FAILED)

    def _needs_password(self) -> bool:
        return not (self._socket.certificate_name or self._gateway.authenticator.admits_anonymous)

    def _mechanisms(self) -> tuple[str, ...]:
        by_certificate = ("EXTERNAL",) * bool(self._socket.certificate_name)
        return (
            *by_certificate,
            "PLAIN",
            *("ANONYMOUS",) * self._gateway.authenticator.admits_anonymous,
        )

    def credentials(self, tenant: str, client_id: str) -> Credentials:
        peer = self._socket.source, self._socket.certificate_name
        given = self._user, self._password, tenant, client_id
        return Credentials(*given, *peer, protocol="amqp", connection=self._socket.peer)

    def _begin(self, init: SaslInit) -> None:
        if init.mechanism not in (offered := self._mechanisms()):
            message = f"The SASL mechanism {quoted(str(init.mechanism))} is not offered."
            raise MeshMQError(Problem("login-failed", message, f"Use {' or '.join(offered)}."))
        self._tenant = tenant_in(init.hostname)
        if init.mechanism in ("ANONYMOUS", "EXTERNAL"):
            self._pass()
        elif init.initial_response:
            self._check_plain(init.initial_response)
        else:
            self._send(SaslChallenge(b""))
            self._expected = SaslResponse

    def _check_plain(self, response: bytes) -> None:
        try:
            acting_as, self._user, self._password = response.decode().split("\0")
        except ValueError:
            raise MeshMQError(LOGIN_FAILED) from None
        if acting_as not in ("", self._user):
            raise MeshMQError(LOGIN_FAILED)
        self._is_waiting = True
        self._gateway.wake()
        self._gateway.authenticator.check(self.credentials(self._tenant, ""), self._checked)

    def _checked(self, login: Login | Problem) -> None:
        # Only wrong credentials fail SASL. Any other problem waits for the open, whose answer can
        # explain it. Proton also treats every SASL failure as final, even one marked as temporary.
        if isinstance(login, Problem) and login.code == LOGIN_FAILED.code:
            self._on_checked(login)
        else:
            if isinstance(login, Problem) and login.code in PASSING_LOGIN_CODES:
                self.deferred_problem = login
            self._is_waiting = False
            self._pass()
            self._on_checked(None)

    def _pass(self) -> None:
        self._send(SaslOutcome(_OK))
        self._expected, self._has_passed_sasl = None, True

    def _send(self, body: Composite) -> None:
        self._socket.write(frames.encode(body, type=frames.SASL))


def _wrong_protocol(header: bytes) -> MeshMQError:
    if header in _OLDER_VERSIONS:
        message = (
            f"The client speaks AMQP {_OLDER_VERSIONS[header]}, "
            "which despite its name is another protocol than AMQP 1.0 or 0-9-1."
        )
        return unsupported("protocol", message, "Use a client of one of those.")
    if header.startswith((b"\x16\x03", b"AMQP\x02")):
        message = "The client asks for TLS, which this port does not speak."
        return unsupported("protocol", message, "Connect with amqp://, not amqps://.")
    message = "The client did not start with the header of AMQP 1.0."
    return unsupported("protocol", message, "Check the port.")
