"""Applies MQTT's commands, and checks that each comes from the connection that has the session."""

from meshmq.errors import Problem
from meshmq_node.statemachine.apply import publish_commands
from meshmq_node.statemachine.commands import Publish
from meshmq_node.statemachine.effects import Published, Result
from meshmq_node.statemachine.mqtt import (
    commands,
    retained_commands,
    session_lifecycle,
    subscription_commands,
)
from meshmq_node.statemachine.mqtt.commands import MqttCommand, Sender
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.state import Boot, State

_ALREADY_PUBLISHED = Problem("will-published", "Another node has published this will.")
_HALTED = Problem("halted", "An earlier message was refused, so this one was stored nowhere.")


def run(state: State, node: str, command: MqttCommand) -> Result:
    if isinstance(command, commands.Open):
        return session_lifecycle.open_session(state, node, command)
    if isinstance(command, commands.SendCopies):
        retained_commands.send_copies(state, command)
        return None
    if (session := state.boots[node].clients.get(command.client)) is None:
        return session_lifecycle.TAKEN_OVER
    match command:
        case commands.Close():
            session_lifecycle.close(state, session, command)
        case commands.Subscribe():
            return subscription_commands.subscribe(state, session, command.subscriptions)
        case commands.Unsubscribe():
            subscription_commands.unsubscribe(state, session, command.filters)
        case commands.Exchanges():
            _record_exchanges(session, command)
        case commands.Recall():
            retained_commands.recall(state, session, command)
    return None


def _record_exchanges(session: MqttSession, command: commands.Exchanges) -> None:
    for packet_id in command.released:
        session.incoming.remove(packet_id, packet_id + 1)
    for packet_id in command.completed:
        session.outgoing.pop(packet_id, None)
    session.outgoing.update(command.begun)


def publish(state: State, boot: Boot, command: Publish, sender: Sender, arrival: Run) -> Result:
    if sender.will:
        return _publish_will(state, command, sender, arrival)
    if not sender.client:
        return publish_commands.publish(state, command, arrival)
    if (session := boot.clients.get(sender.client)) is None:
        return session_lifecycle.TAKEN_OVER
    if session.is_halted:
        return _HALTED
    result = publish_commands.publish(state, command, arrival)
    for outcome in result.outcomes if isinstance(result, Published) else []:
        if outcome.problem is not None:
            session.is_halted = sender.halts
            continue
        # The packet id is stored in the same entry as the message, so that no failure can leave one
        # without the other.
        for packet_id in sender.ids[outcome.sequence : outcome.sequence + outcome.count]:
            if packet_id not in session.incoming:
                session.incoming.add(packet_id, packet_id + 1)
    return result


def _publish_will(state: State, command: Publish, sender: Sender, arrival: Run) -> Result:
    key = command.tenant, command.client_id
    if key not in state.due_wills or state.due_wills[key].generation != sender.will:
        return _ALREADY_PUBLISHED
    del state.due_wills[key]
    result, counters = (
        publish_commands.publish(state, command, arrival),
        state.tenants[key[0]].mqtt.counters,
    )
    if isinstance(result, Published) and result.outcomes[0].problem is None:
        counters.wills_published += 1
    else:
        counters.wills_refused += 1
    return result


def run_timers(state: State) -> None:
    session_lifecycle.run_timers(state)
    retained_commands.run_timers(state)
