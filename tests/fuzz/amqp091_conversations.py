"""Fuzzes whole AMQP 0-9-1 conversations, against a node that runs in memory.

pip install atheris
python -m tests.fuzz.amqp091_conversations -max_total_time=600 -timeout=20
"""

import sys
import tempfile
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(
    include=["meshmq_node.protocols.amqp091", "meshmq_node.gateway", "meshmq_node.delivery"]
):
    from tests.support.amqp091_fuzzing import check_conversations

if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp(prefix="amqp091-corpus-"))
    for seed in range(50):
        (corpus / f"seed-{seed}").write_bytes(Random(seed).randbytes(1500))
    atheris.Setup([*sys.argv, str(corpus)], check_conversations)
    atheris.Fuzz()
