"""Fuzzes MQTT's codec, and whole connections to a node that runs in memory.

pip install atheris
python -m tests.fuzz.mqtt -max_total_time=600 -timeout=5
"""

import logging
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris
import structlog

with atheris.instrument_imports(
    include=[
        "meshmq_node.protocols",
        "meshmq_node.statemachine.mqtt",
        "meshmq_node.delivery.retained_delivery",
    ]
):
    from tests.support import mqtt_packets as packets
    from tests.support.mqtt_fuzzing import CHECKS


def test_one_input(data: bytes) -> None:
    """The first byte picks the check."""
    if data:
        CHECKS[data[0] % len(CHECKS)](data[1:])


def seeds() -> list[bytes]:
    """Return valid input to start from, since random bytes rarely get past a login."""
    found = [b"\2" + Random(number).randbytes(160) for number in range(8)]
    for version in (4, 5):
        will = packets.will(version, "w", b"gone", will_delay=1)
        login = packets.connect(version, "c", False, 5, will, ("u", "p"), session_expiry=9)
        extras = {"alias": 1, "user": [("k", "v")], "message_expiry": 5, "response_topic": "r"}
        session = (
            packets.subscribe(version, 1, [("a/#", 2), ("$share/g/+", 1)], subscription_id=7)
            + packets.publish(version, "a/b", b"body", 2, 1, True, **extras) * 2
            + packets.ack(packets.PUBREL, 1)
            + packets.unsubscribe(version, 2, ["a/#"])
            + packets.PING
            + packets.disconnect(version, 4)
        )
        found += [check + each for check in (b"\0", b"\1") for each in (session, login + session)]
    return found


if __name__ == "__main__":
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    corpus = Path(tempfile.mkdtemp(prefix="mqtt-corpus-"))
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([*sys.argv, str(corpus)], test_one_input)
    atheris.Fuzz()
