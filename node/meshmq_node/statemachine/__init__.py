"""The replicated state machine: queues, consumers, producers and outboxes.

The state machine does no I/O and reads no clock. It uses only integers, bytes, plain string
comparison and containers that keep insertion order, so every node that applies the same log has the
same state.

Start with `machine.py`, which applies one log entry: the commands of `commands.py` change the
`State` of `state.py`, through the functions in `apply/`, and yield the effects of `effects.py`.
`tenant.py` matches a topic to its queues.

Three terms recur. A message's position is its place in the log, and its sequence is its number in
one queue. A run is a group of consecutive messages that are handled together.
"""
