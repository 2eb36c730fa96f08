"""The replicated state machine: queues, consumers, producers and outboxes.

It does no I/O and reads no clock. It uses only integers, bytes, plain string comparison and
containers that keep insertion order, so every node that applies the same log has the same state.
"""
