"""Enforces the restrictions on queues and topic endpoints that only SEMP can set."""

from meshmq.errors import Problem, quoted
from meshmq_node.delivery.binding import Binding
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access.rights import Rights
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.semp_notes import NO_TOPIC, Attributes
from meshmq_node.statemachine.state import State


def refuse_kind(rights: Rights, state: State, binding: Binding) -> Problem | None:
    """Return a problem if the user's client profile forbids this kind of binding."""
    is_new = binding.create is not None and state.find_queue(binding.tenant, binding.queue) is None
    return rights.restrictions.refuse_binding(binding.queue, is_new=is_new)


def refuse_binding(rights: Rights, state: State, login: Login, binding: Binding) -> Problem | None:
    if (queue := state.find_queue(binding.tenant, binding.queue)) is None:
        return None
    if binding.create is not None and queue.settings.subscriptions != (NO_TOPIC,):
        present = queue.settings.subscriptions, queue.settings.selector or ""
        is_change = present != (binding.create.subscriptions, binding.selector)
        if is_change and _may_only_consume(rights, state, login, queue):
            return _needs_permission("change the topic or selector of", queue)
    return _refuse_consumer(state, queue, binding.client_id)


def refuse_deletion(rights: Rights, state: State, login: Login, endpoint: str) -> Problem | None:
    queue = state.find_queue(login.tenant, endpoint)
    if queue is not None and _may_only_consume(rights, state, login, queue):
        return _needs_permission("delete", queue)
    return None


def _semp_attributes(state: State, queue: Queue) -> Attributes:
    return state.tenants[queue.tenant].semp_notes.of("queue").get(queue.name, {})


def _may_only_consume(rights: Rights, state: State, login: Login, queue: Queue) -> bool:
    is_endpoint = queue.kind is QueueKind.TOPIC_ENDPOINT
    if not is_endpoint or _semp_attributes(state, queue).get("permission") != "consume":
        return False
    is_owner = queue.settings.owner in (login.user, login.account)
    return not (is_owner or rights.is_unlimited or rights.lists(queue.name))


def _needs_permission(action: str, queue: Queue) -> Problem:
    return Problem(
        "not-authorized",
        f"This user may not {action} {quoted(queue.name)}. Nothing was changed.",
        "An administrator can raise its permission through SEMP.",
    )


def _refuse_consumer(state: State, queue: Queue, client_id: str) -> Problem | None:
    """Enforce maxBindCount.

    A client id that is already bound is never refused, so that a client can reconnect before the
    node has noticed that its old connection is lost.
    """
    limit = _semp_attributes(state, queue).get("maxBindCount")
    if limit is None or len(queue.consumers) < limit:
        return None
    if any(each.client_id == client_id for each in queue.consumers):
        return None
    message = f"Queue {quoted(queue.name)} has reached its maxBindCount of {limit:,}."
    return Problem("limit-reached", message, "Stop a consumer, or raise it through SEMP.")
