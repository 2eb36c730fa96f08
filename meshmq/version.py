"""The release number, and whether this installation is compiled.

The build reads the number from this module, so it imports nothing at its top level.
"""

__version__ = "0.2.0"


def is_compiled() -> bool:
    """Whether this installation has its hot modules as machine code."""
    from meshmq import envelope_bytes

    return not envelope_bytes.__file__.endswith(".py")


def form() -> str:
    return "compiled" if is_compiled() else "pure"
