"""Exchanges and their bindings, as docs/exchanges.md describes them.

`patterns.py` turns a binding into subscriptions, and `candidates.py` tests those that match.
`table.py` holds a tenant's exchanges and follows a message through them, and `routes.py` adds the
queues that it reaches to its route. `dead_letters.py` says where dead letters are published.
"""
