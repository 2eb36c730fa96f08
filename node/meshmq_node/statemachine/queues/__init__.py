"""One queue: its backlog, its consumers, and the lifecycle and dispatch of its messages."""
