"""Decides which of the commands that wait at this node go to the log next.

A command that has been sent is applied before every later one, and so delays them all. A node
therefore keeps only a small window of commands in flight, measured by the time to apply them, and
shares it between tenants. Each client's commands keep their order, and so do the commands that set
a tenant's retained or last values. While the window has room for every waiting command, all
commands keep their order.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from meshmq_node.base.fair_queue import FairQueue, TenantQueue
from meshmq_node.statemachine.effects import Result

Done = Callable[[Result], None]
ClientKey = tuple[str, str]  # A tenant, and a client id.

SITE: ClientKey = "", ""  # The source of the node's own commands, and of management's.
# A command that takes longer than this to apply is "heavy". The whole site sends only one heavy
# command at a time: see pacing.py.
HEAVY_NS = 30_000_000

_WINDOW_NS: Final = 50_000_000
# A command that waits for another region delays nobody meanwhile, so more may be in flight.
_DISTANT_WINDOW_NS: Final = 250_000_000
_TRICKLE_NS: Final = 5_000_000  # What a tenant may still have in flight when the window is full.
_CLIENT_BACKLOG_NS_MAX: Final = 250_000_000
_TENANT_BACKLOG_NS_MAX: Final = 500_000_000


class Waiting:
    """A submitted command, from `Batcher.submit` until its result is known."""

    def __init__(
        self, serial: int, tenant: str, command: bytes, apply_ns: int, cost_ns: int
    ) -> None:
        self.serial = serial
        self.tenant = tenant
        self.command = command  # Encoded, as are the parts and the guard.
        self.apply_ns = apply_ns  # The estimated time to apply the command.
        self.cost_ns = cost_ns  # `apply_ns` plus the time to handle the command's bytes.
        self.is_heavy = apply_ns > HEAVY_NS
        self.parts: list[bytes] = []  # The rest of a large message. Each gets its own log entry.
        self.guard = b""
        self.items = 1
        self.done: Done | None = None
        self.memory = 0
        self.submitted_at = 0.0
        self.tenant_index = 0
        self.sets_value = False


class _Client:
    def __init__(self, name: str) -> None:
        self.name = name
        self.waiting: deque[Waiting] = deque()
        self.waiting_ns = 0


class _Tenant:
    def __init__(self, name: str) -> None:
        self.name = name
        self.clients: dict[str, _Client] = {}
        self.line: FairQueue[_Client] = FairQueue()  # The clients whose next command is not heavy.
        # The waiting commands that set a retained or last value, oldest first.
        self.values: deque[tuple[_Client, Waiting]] = deque()
        self.waiting_ns = 0
        self.in_flight_ns = 0


class Admission:
    def __init__(self) -> None:
        self.count = 0  # How many commands are waiting.
        self.is_held = False  # A node of the site is behind, so only `_TRICKLE_NS` may be sent.
        self.has_turn = False  # The leader has allowed this node to send one heavy command.
        self.is_distant = False  # This node's commands are committed across two regions.
        self._tenants: dict[str, _Tenant] = {}
        # The tenants with a client in `line`, least recently served first.
        self._busy: dict[_Tenant, None] = {}
        self._heavy: TenantQueue[_Client] = TenantQueue()
        self._in_flight_ns = 0

    @property
    def wants_turn(self) -> bool:
        return len(self._heavy) > 0

    def has_room(self, source: ClientKey) -> bool:
        """Whether a client may submit more.

        A client with nothing waiting always may, so that it is not blocked by its tenant's other
        clients.
        """
        tenant = self._tenants.get(source[0])
        if tenant is None or (client := tenant.clients.get(source[1])) is None:
            return True
        return (
            client.waiting_ns < _CLIENT_BACKLOG_NS_MAX
            and tenant.waiting_ns < _TENANT_BACKLOG_NS_MAX
        )

    def add(self, source: ClientKey, command: Waiting) -> None:
        if (tenant := self._tenants.get(source[0])) is None:
            tenant = self._tenants[source[0]] = _Tenant(source[0])
        if (client := tenant.clients.get(source[1])) is None:
            client = tenant.clients[source[1]] = _Client(source[1])
        client.waiting.append(command)
        client.waiting_ns += command.cost_ns
        tenant.waiting_ns += command.cost_ns
        self.count += 1
        if command.sets_value:
            tenant.values.append((client, command))
        if len(client.waiting) == 1:
            self._enqueue(tenant, client)

    def take(self) -> list[Waiting]:
        """Return what may be sent now, oldest first. Each is in flight until it is `finished`."""
        taken: list[Waiting] = []
        if self.has_turn and self.wants_turn:
            client = self._heavy.pop()
            taken.append(self._advance(self._tenants[client.waiting[0].tenant], client))
        self.has_turn = False
        window_ns = _DISTANT_WINDOW_NS if self.is_distant else _WINDOW_NS
        share_ns = window_ns // max(len(self._busy), 1)
        for tenant in list(self._busy):
            before = len(taken)
            while len(tenant.line) and self._may_send(tenant, share_ns, window_ns):
                taken.append(self._advance(tenant, tenant.line.pop()))
            if len(taken) > before:
                del self._busy[tenant]
                if len(tenant.line):
                    self._busy[tenant] = None
        return sorted(taken, key=_serial)

    def finished(self, command: Waiting) -> None:
        tenant = self._tenants[command.tenant]
        tenant.in_flight_ns -= _weight(command)
        self._in_flight_ns -= _weight(command)
        if not (tenant.in_flight_ns or tenant.clients):
            del self._tenants[tenant.name]

    def _may_send(self, tenant: _Tenant, share_ns: int, window_ns: int) -> bool:
        if not self.is_held and self._in_flight_ns < window_ns and tenant.in_flight_ns < share_ns:
            return True
        is_trickle = tenant.in_flight_ns + tenant.line.peek().waiting[0].cost_ns <= _TRICKLE_NS
        return is_trickle and self._in_flight_ns < 2 * window_ns

    def _advance(self, tenant: _Tenant, client: _Client) -> Waiting:
        command = client.waiting.popleft()
        client.waiting_ns -= command.cost_ns
        tenant.waiting_ns -= command.cost_ns
        tenant.in_flight_ns += _weight(command)
        self._in_flight_ns += _weight(command)
        self.count -= 1
        if command.sets_value:
            tenant.values.popleft()
        if command.sets_value and tenant.values:
            other, following = tenant.values[0]
            if other is not client and other.waiting[0] is following:
                self._enqueue(tenant, other)
        if client.waiting:
            self._enqueue(tenant, client)
        else:
            del tenant.clients[client.name]
        return command

    def _enqueue(self, tenant: _Tenant, client: _Client) -> None:
        command = client.waiting[0]
        if command.sets_value and tenant.values[0][1] is not command:
            return  # The client is queued once the earlier command that sets a value has been sent.
        if command.is_heavy:
            self._heavy.push(tenant.name, client, command.cost_ns)
        else:
            tenant.line.push(client, command.cost_ns)
            self._busy[tenant] = None


def _weight(command: Waiting) -> int:
    """Return the share of the window that a command takes up while it is in flight.

    A heavy command takes almost none: it has been given its turn, and holding other commands back
    would not make it finish sooner.
    """
    return 1 if command.is_heavy else command.cost_ns


def _serial(command: Waiting) -> int:
    return command.serial
