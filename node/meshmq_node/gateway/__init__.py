"""The one interface through which protocols reach the node, with logins and rights.

Start at gateway.py. It hands persistent and direct publishing to publishers.py, consuming and
browsing to queues.py, questions about the replicated state to queries.py, and logins and rights to
security/. Nothing here does I/O.
"""
