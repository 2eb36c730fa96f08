"""Lists and disconnects the clients of the whole site. Each node reports its own clients."""

import heapq
from itertools import count

from msgspec.structs import asdict

from meshmq.errors import MeshMQError, Problem, outcome_unknown, quoted
from meshmq.units import format_time
from meshmq_mesh.network import Network
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import PAGE_SIZE_MAX, Page
from meshmq_node.cluster import site_frames
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.site_frames import AskClients, ClientRow, Clients, OpenTransactions
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.access import AdmittedClient
from meshmq_node.transport import waiting

_ANSWER_S_MAX = 3.0

_DISCONNECTED = Problem(
    "disconnected", "An administrator ended this connection.", "Ask why before connecting again."
)


class ClientManagement:
    """Asks the site's nodes about their clients, without a quorum. Methods raise MeshMQError."""

    def __init__(
        self,
        management: Management,
        gateway: Gateway,
        membership_manager: MembershipManager,
        network: Network,
    ) -> None:
        """The wiring passes the other nodes' questions and answers to `receive`."""
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._membership_manager = membership_manager
        self._network = network
        # Tokens include the count of starts, because an answer may arrive after a restart.
        self._tokens = count(self._status.me.starts << 32)
        self._answers: dict[int, dict[str, list[ClientRow]]] = {}  # By token, and then by node.

    async def clients(self, tenant: str, page: Page) -> Document:
        if tenant not in self._status.state.tenants:
            await self._management.try_catch_up()
            self._management.find_tenant(tenant)
        found: dict[str, ClientRow] = {}
        unanswered: set[str] = set()
        after, size = page.after, (page.limit or PAGE_SIZE_MAX) + 1
        while True:
            rows = await self._ask(AskClients(next(self._tokens), tenant, after, size), unanswered)
            found |= {row.id: row for row in rows[:size]}
            if page.limit is not None or len(rows) < size:
                break
            after = rows[size - 1].id
        listed = page.render("clients", found, lambda name: _describe(found[name], tenant))
        return listed | {"unanswered_nodes": self._names_of(unanswered)}

    async def client(self, tenant: str, wanted: str, *, disconnect: bool = False) -> Document:
        unanswered: set[str] = set()
        if wanted.isascii() and 0 < len(wanted) < 200:
            question = AskClients(next(self._tokens), tenant, "", 1, wanted, disconnect)
            for row in await self._ask(question, unanswered):
                return _describe(row, tenant)
        if (node := wanted.rsplit("-", 2)[0]) in self._names_of(unanswered):
            cause = f"Node {node}, which had that client, did not answer"
            unreachable = Problem("node-unreachable", f"{cause}.", "See `meshmq status`.")
            raise MeshMQError(outcome_unknown(cause) if disconnect else unreachable)
        message = f"This tenant has no connection with the id {quoted(wanted)}."
        raise MeshMQError(Problem("client-not-found", message, "`meshmq client list` has the ids."))

    async def _ask(self, question: AskClients, unanswered: set[str]) -> list[ClientRow]:
        """Return all nodes' rows in order of id, and add silent nodes to `unanswered`."""
        asked = self._membership_manager.admitted.keys() - unanswered
        self._gateway.wake()
        answers = self._answers[question.token] = {self._status.me.id: self._own(question)}
        try:
            for peer in asked:
                site_frames.send(self._network, peer, question)
            await waiting.until(
                lambda: answers.keys() >= asked & self._membership_manager.admitted.keys(),
                _ANSWER_S_MAX,
            )
        finally:
            del self._answers[question.token]
        unanswered |= {
            member.id for member in self._membership_manager.membership.members
        } - answers.keys()
        return sorted((row for rows in answers.values() for row in rows), key=lambda row: row.id)

    def receive(self, peer: str, frame: AskClients | Clients) -> None:
        if isinstance(frame, AskClients):
            site_frames.send(self._network, peer, Clients(frame.token, self._own(frame)))
        elif frame.token in self._answers:
            self._answers[frame.token][peer] = frame.rows

    def _own(self, question: AskClients) -> list[ClientRow]:
        me, access = self._status.me, self._gateway.access
        connections = {
            f"{me.name}-{me.starts}-{connection.number:08}": (key, connection)
            for key, connection in access.connections(question.tenant)
        }
        wanted = (
            each for each in connections if each > question.after and question.only in ("", each)
        )
        transactions = self._transactions_by_login()
        rows = [
            _row(each, me.name, connections[each][1], transactions)
            for each in heapq.nsmallest(question.count, wanted)
        ]
        if question.disconnect and question.only in connections:
            key, connection = connections[question.only]
            access.leave(key)
            connection.end(_DISCONNECTED)
        return rows

    def _transactions_by_login(self) -> dict[int, OpenTransactions]:
        """The key is the login's `id`, because two connections may have equal logins."""
        sums: dict[int, OpenTransactions] = {}
        for transaction, age_ms in self._gateway.transactions.ages_ms():
            total = sums.setdefault(id(transaction.login), OpenTransactions(0, 0, 0, age_ms))
            total.count += 1
            total.operations += transaction.operations
            total.bytes += transaction.size
        return sums

    def _names_of(self, nodes: set[str]) -> list[str]:
        return sorted(
            each.name for each in self._membership_manager.membership.members if each.id in nodes
        )


def _row(
    name: str, node: str, connection: AdmittedClient, transactions: dict[int, OpenTransactions]
) -> ClientRow:
    login = connection.login
    facts = connection.protocol, connection.address, connection.since_ms
    return ClientRow(name, node, login.client_id, login.user, *facts, transactions.get(id(login)))


def _describe(row: ClientRow, tenant: str) -> Document:
    return {
        "id": row.id,
        "client_id": row.client_id,
        "user": row.user or None,
        "tenant": tenant,
        "protocol": row.protocol,
        "node": row.node,
        "address": row.address,
        "connected_at": format_time(row.since_ms),
        "transactions": None if row.transactions is None else asdict(row.transactions),
    }
