"""Sockets, WebSockets, HTTP and TLS, on which the protocols and the API are served."""
