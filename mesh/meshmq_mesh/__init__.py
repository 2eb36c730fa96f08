"""Connections between nodes and sites, the spread of subscriptions, and routes.

`link_state`, `router`, `topology` and `interest` are cores with no I/O. `connection_manager`, `dialling` and
`channel` are their asyncio shell.
"""
