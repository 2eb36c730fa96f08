"""Fuzzes AMQP 0-9-1's frames, methods, tables and message mapping.

pip install atheris
python -m tests.fuzz.amqp091_codec -max_total_time=600 -timeout=10
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["meshmq_node.protocols.amqp091"]):
    from tests.support.amqp091_codec_fuzzing import CODEC_CHECKS, SEEDS


def check_codec(data: bytes) -> None:
    """The first byte picks the check."""
    if data:
        CODEC_CHECKS[data[0] % len(CODEC_CHECKS)](data[1:])


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp(prefix="amqp091-corpus-"))
    for number, (check, seed) in enumerate(SEEDS):
        (corpus / f"seed-{number}").write_bytes(bytes([CODEC_CHECKS.index(check)]) + seed)
    atheris.Setup([*sys.argv, str(corpus)], check_codec)
    atheris.Fuzz()
