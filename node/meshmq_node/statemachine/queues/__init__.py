"""The data structures of one queue: its backlog, its consumers and its timers.

Start with `queue.py`. `kinds.py` says how the kinds of queue differ. The functions that move
messages into and out of queues are in `apply/`.
"""
