"""Escapes untrusted text for a terminal, so that it cannot move the cursor or forge a line."""

import re

# Controls, line separators, overrides of the writing direction, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return one line, with whatever a terminal would act on written as a Python escape."""
    return _UNSAFE.sub(lambda found: ascii(found.group())[1:-1], text)
