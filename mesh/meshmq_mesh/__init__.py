"""Connections between nodes and sites, the spread of subscriptions, and routes.

`atlas`, `router`, `topology` and `interest` are cores with no I/O. `switchboard`, `dialling` and
`channel` are their asyncio shell.
"""
