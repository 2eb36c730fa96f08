"""Applies MQTT's commands, and checks that each comes from the connection that has the session."""

from meshmq.errors import Problem
from node.broker import publishing
from node.broker.backlog import Run
from node.broker.commands import Publish
from node.broker.effects import Published, Result
from node.broker.mqtt import commands, retaining, sessions, subscribing
from node.broker.mqtt.book import MqttSession
from node.broker.mqtt.commands import MqttCommand, Sender
from node.broker.state import Boot, State

_ALREADY_PUBLISHED = Problem("will-published", "Another node has published this will.")
_HALTED = Problem("halted", "An earlier message was refused, so this one was stored nowhere.")


def run(state: State, node: str, command: MqttCommand) -> Result:
    if isinstance(command, commands.Open):
        return sessions.open_session(state, node, command)
    if isinstance(command, commands.SendCopies):
        retaining.send_copies(state, command)
        return None
    if (session := state.boots[node].clients.get(command.client)) is None:
        return sessions.TAKEN_OVER
    match command:
        case commands.Close():
            sessions.close(state, session, command)
        case commands.Subscribe():
            return subscribing.subscribe(state, session, command.subscriptions)
        case commands.Unsubscribe():
            subscribing.unsubscribe(state, session, command.filters)
        case commands.Exchanges():
            _note_exchanges(session, command)
        case commands.Recall():
            retaining.recall(state, session, command)
    return None


def _note_exchanges(session: MqttSession, command: commands.Exchanges) -> None:
    for packet_id in command.released:
        session.incoming.remove(packet_id, packet_id + 1)
    for packet_id in command.completed:
        session.outgoing.pop(packet_id, None)
    session.outgoing.update(command.begun)


def publish(state: State, boot: Boot, command: Publish, sender: Sender, arrival: Run) -> Result:
    if sender.will:
        return _publish_will(state, command, sender, arrival)
    if not sender.client:
        return publishing.publish(state, command, arrival)
    if (session := boot.clients.get(sender.client)) is None:
        return sessions.TAKEN_OVER
    if session.is_halted:
        return _HALTED
    result = publishing.publish(state, command, arrival)
    for outcome in result.outcomes if isinstance(result, Published) else ():
        if outcome.problem is not None:
            session.is_halted = sender.halts
            continue
        # In the same entry as the message, so that no failure can leave one without the other.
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
        publishing.publish(state, command, arrival),
        state.tenants[key[0]].mqtt.counters,
    )
    if isinstance(result, Published) and result.outcomes[0].problem is None:
        counters.wills_published += 1
    else:
        counters.wills_refused += 1
    return result


def tend(state: State) -> None:
    sessions.tend(state)
    retaining.tend(state)
