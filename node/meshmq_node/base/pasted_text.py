"""Explains parse errors that are caused by pasted text, such as curly quotes or odd spaces."""

import re

# The Unicode spaces that file formats do not treat as white space.
ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"

_FAULTS = (
    ("^```", "has the fence of a block in Markdown", "Remove it, and the one at the end."),
    ("[\xa0\u2007\u202f]", "has a no-break space", "Replace it with an ordinary one."),
    (ODD_SPACE, "has an invisible or unusual space", "Type the line again."),
    (
        r"[\u2018\u201c\u201d]|(?<!\w)\u2019|\u2019(?!\w)",
        "has curly quotes",
        'Use straight ones: ".',
    ),
)


def fault_in(line: str) -> tuple[str, str] | None:
    """Return what pasting left in a line that could not be parsed, and the remedy."""
    return next(((has, remedy) for found, has, remedy in _FAULTS if re.search(found, line)), None)


def remedy_for(text: str) -> str:
    """Return advice about a refused value, or "" if pasting is not the cause."""
    if "\t" in text:
        return "It has a tab. Remove it."
    return "It {}. {}".format(*found) if (found := fault_in(text)) else ""
