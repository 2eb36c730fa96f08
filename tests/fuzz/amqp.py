"""Fuzzes AMQP's values, messages and connections, and WebSocket frames.

pip install atheris
python -m tests.fuzz.amqp codecs -max_total_time=600 -timeout=10
python -m tests.fuzz.amqp connections -max_total_time=600 -timeout=10

The two parts run separately, because a connection needs a node, and takes a thousand times as long.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris
import structlog

with atheris.instrument_imports(
    include=["meshmq_node.protocols", "meshmq_node.delivery.link_credit"]
):
    # A node loads the coordinator on first use, which would be too late to instrument it.
    from meshmq_node.protocols.amqp import coordinator, frames, performatives  # noqa: F401
    from tests.support.amqp import begin, flow, message, request, selector
    from tests.support.amqp_fuzzing import CODEC_CHECKS, check_connection


def check_codec(data: bytes) -> None:
    """The first byte picks the check."""
    if data:
        CODEC_CHECKS[data[0] % len(CODEC_CHECKS)](data[1:])


def seeds() -> dict[str, list[bytes]]:
    """Return valid input to start from, since random bytes rarely get past a login."""
    sound = message(b"body", properties={"ce_time": 1.5}, to="a", reply_to="topic:r", message_id=1)
    source = performatives.Source("b", filter=selector("n = 1"), capabilities=("queue",))
    session = (
        frames.encode(performatives.Attach("in", 0, False, target=performatives.Target("b")))
        + frames.encode(performatives.Transfer(0, 0, b"", 0), payload=sound)
        + frames.encode(performatives.Attach("out", 1, True, source=source))
        + frames.encode(flow(0, 9, 1, 0, 9, drain=True))
        + frames.encode(performatives.Disposition(True, 0, 1, True, performatives.Accepted()))
        + frames.encode(performatives.Attach("txn", 2, False, target=performatives.Coordinator()))
        + frames.encode(performatives.Transfer(2, 1, b""), payload=request(performatives.Declare()))
        + frames.encode(performatives.Close())
    )
    login = (
        frames.SASL_HEADER
        + frames.encode(performatives.SaslInit("PLAIN", b"\0a\0b"), type=frames.SASL)
        + frames.AMQP_HEADER
        + frames.encode(performatives.Open("seed"))
        + frames.encode(begin())
    )
    moves = bytes([0, 8, 1, 2, 0, 9, 2, 0, 200, 0, 9, 0, 8, 0, 0, 4, 225, 7, 8, 0, 0, 6, 0, 1])
    header = b"\x82\xa1p\x91\x92\xa1a\x01\xa1c\xa1b"
    return {
        "codecs": [b"\0" + sound, b"\1" + sound, b"\2" + header, b"\4" + session],
        "connections": [b"\xff\xff" + session, b"\xff\xff" + login + session, moves],
    }


if __name__ == "__main__":
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    part = sys.argv.pop(1)
    corpus = Path(tempfile.mkdtemp(prefix="amqp-corpus-"))
    for number, seed in enumerate(seeds()[part]):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([*sys.argv, str(corpus)], check_codec if part == "codecs" else check_connection)
    atheris.Fuzz()
