"""Sockets, WebSockets, HTTP and TLS, on which the protocols and the API are served.

Start with `protocol_handler.py`, the interface that a protocol implements. A client's bytes pass
through a `throttle`, which the `poller` tells when to read, then TLS if the port has it, and then
reach either a `connection` or `http/`.
"""
