"""Commands for queues, topic endpoints and replay. Start at queue.py."""
