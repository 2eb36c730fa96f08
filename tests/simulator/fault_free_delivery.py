"""Checks that, once all faults are over, nothing is refused and no direct message is lost.

While faults last, a direct message may rightly be lost, so only now can its arrival be demanded.
"""

from tests.simulator.clients import Subscriber

_PATIENCE_S = 5


def check_delivery(world):
    events, checks = world.events, world.checks
    subscribers = [each for each in world.clients if isinstance(each, Subscriber)]
    publishers = [each for each in world.publishers if each.name.startswith("publisher")]

    def unready():
        if not all(each.socket and each.socket.is_welcomed for each in publishers):
            return "a publisher is not connected"
        return None if all(each.is_subscribed for each in subscribers) else "a subscriber waits"

    events.run_until(unready, _PATIENCE_S)
    events.run_for(0.3)  # Longer than any frame is delayed, so the subscriptions have spread.
    names = [name for publisher in publishers for name in publisher.probe()]

    def unheard():
        for name in names:
            topic, origin = checks.topics[name]
            for subscriber in subscribers:
                group = [each for each in subscribers if each.listener == subscriber.listener]
                is_due = any(each.takes(topic, origin) for each in group)
                if is_due and not checks.has_heard(subscriber.listener, name):
                    return f"loss: {subscriber.name} was not sent {name}, though all was well"
        return None

    events.run_until(unheard, _PATIENCE_S)
    checks.sent_after_faults.update(names)
    events.counts["direct deliveries demanded"] += len(names)
