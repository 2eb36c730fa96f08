"""Exchanges and their bindings, as docs/exchanges.md describes them.

`table.py` holds a tenant's exchanges and follows a message through them, and `routers.py` matches it
against one exchange's bindings. `dead_letters.py` has the state machine's part in sending dead
letters to an exchange.
"""
