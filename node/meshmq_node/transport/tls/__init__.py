"""TLS for a node's ports. Start with `node_secrets.py`, which loads and reloads the files."""

import asyncio


def certificate_name(transport: asyncio.BaseTransport | None) -> str:
    """The common name of the client's certificate, or "" unless it showed one that was verified."""
    certificate = transport.get_extra_info("peercert") if transport is not None else None
    subject = (certificate or {}).get("subject", ())
    names = [value for part in subject for key, value in part if key == "commonName"]
    # With several names, it is unclear which one is meant, so none is used.
    return str(names[0]) if len(names) == 1 else ""
