"""The asyncio client. Its public names are exported by `meshmq`.

Start with `client`, the public interface. `session` holds what outlives a connection and
reconnects, `producer` tracks unanswered publishes, and `streams` and `consumer` receive. Every
message passes through `outgoing` or `incoming`, which are compiled.
"""
