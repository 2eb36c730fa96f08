"""TLS for a node's ports."""

import asyncio


def certificate_name(transport: asyncio.BaseTransport | None) -> str:
    """The common name of the client's certificate, or "" unless it showed one that was verified."""
    certificate = transport.get_extra_info("peercert") if transport is not None else None
    subject = (certificate or {}).get("subject", ())
    names = [value for part in subject for key, value in part if key == "commonName"]
    return str(names[0]) if len(names) == 1 else ""  # Of several, none is surely the one meant.
