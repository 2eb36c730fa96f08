"""Checks that a site ends a node's clients only if that term's leader lost contact with it."""

from collections import defaultdict

from meshmq.topics import MQTT_PREFIXES
from meshmq_node.statemachine.commands import NodeLost
from meshmq_node.statemachine.mqtt.commands import Open
from tests.simulator.events import Violation


class NodeLosses:
    def __init__(self, events):
        self._events = events
        # By site and term: the nodes that the leader lost contact with.
        self._missed = defaultdict(set)
        self._held = {}  # By incarnation: each node's consumers and MQTT sessions.

    def watch(self, host):
        core = host.core
        replica = core.replica

        def note_absences():
            if leading := replica.leading:
                admitted, find = core.membership_manager.admitted, replica.log.membership.find
                for node in core.state.boots:
                    if node != core.me.id and not (node in admitted and find(node)):
                        self._missed[host.site, leading.term].add(node)

        core.step_hooks.append(note_absences)

    def applied(self, host, index, batch):
        state = host.core.state
        before = self._held.get(state.incarnation, {})
        after = self._held[state.incarnation] = {
            node: (list(boot.consumers.values()), list(boot.clients.values()))
            for node, boot in state.boots.items()
        }
        for command in batch.commands:
            if not isinstance(command, NodeLost) or command.node not in before:
                continue
            term = host.core.replica.log.term_at(index)
            if command.node in self._missed[host.site, term]:
                continue
            self._events.counts["reports of a lost node that came after their term"] += 1
            if any(after.get(command.node, ())):
                # Applying NodeLost ends all the node's clients, so this report was ignored.
                continue
            consumers, sessions = before[command.node]
            # The same batch may rightly have deleted a queue, or taken a private one over.
            epochs = [each.queue.name for each in consumers if _is_open_to_all(state, each.queue)]
            opened = {each.client_id for each in batch.commands if isinstance(each, Open)}
            closed = [
                each.client_id
                for each in sessions
                if each.client_id not in opened and _is_left_alone(state, each)
            ]
            if epochs or closed:
                raise Violation(
                    f"late: the leader of term {term} at {host.site.name} never lost a node, yet "
                    f"its consumers of {epochs} and its MQTT clients {closed} were ended"
                )


def _is_open_to_all(state, queue):
    is_private = queue.lease is not None or queue.name.startswith(MQTT_PREFIXES)
    return not is_private and state.find_queue(queue.tenant, queue.name, queue.id) is not None


def _is_left_alone(state, session):
    tenant = state.tenants.get(session.tenant)
    now = tenant and tenant.mqtt.sessions.get(session.client_id)
    return bool(now) and not now.node
