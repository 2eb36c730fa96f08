"""Fuzzes the reading and writing of HTTP headers, and the mapping that they lead to.

pip install atheris
python -m tests.fuzz.rest_headers -max_total_time=600 -timeout=5
"""

import sys

import atheris

with atheris.instrument_imports(include=["meshmq", "meshmq_node.protocols"]):
    from tests.support.header_fuzzing import NAMES, WORDS, check_lines


def test_one_input(data: bytes) -> None:
    """A line's first byte picks a name to start from, and bytes from 224 stand for words."""
    lines = []
    for line in filter(None, data.split(b"\n")):
        suffix, _, value = line[1:].partition(b"\r")
        pieces = (
            WORDS[byte % len(WORDS)].encode() if byte >= 224 and line[0] < 128 else bytes([byte])
            for byte in value
        )
        name = NAMES[line[0] % len(NAMES)] + suffix.decode(errors="surrogateescape")
        lines.append((name, b"".join(pieces).decode(errors="surrogateescape")))
    check_lines(lines)


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
