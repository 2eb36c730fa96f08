"""Connections between nodes and sites, the spread of subscriptions, and routes.

Start with `router`, which forwards frames along the routes that `topology` computes from the
`link_state` database. `ingress` is where received frames enter them. None of those does any I/O.
`connection_manager`, `dialler` and `channel` run the connections with asyncio.
"""
