"""AMQP 0-9-1, as docs/amqp-0-9-1.md describes it. Nothing here does I/O.

Start with `handler.py`, which reads one connection's frames. After the `handshake` it passes them
to each channel's `dispatcher`. That keeps them in order, and gives each method to the `publisher`,
to `consuming`, or to `topology` for exchanges and queues. Those share a `channel`, and all channels
share a `connection`.

`frames`, `methods`, `content`, `tables` and `properties` are the codec.
"""
