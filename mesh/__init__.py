"""Connections between nodes and sites, the spread of subscriptions, and routes.

`router`, `topology` and `interest` are cores with no I/O. `switchboard` is their asyncio shell.
"""
