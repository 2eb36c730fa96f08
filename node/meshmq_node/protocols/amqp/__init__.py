"""AMQP 1.0, as docs/amqp.md describes it. Nothing here does I/O.

Start with `handler.py`, which reads one connection's frames. It passes them to a `session`, and
that to a link: `inbound` for messages that the client publishes, and `outbound` for those that it
consumes. An inbound link may lead to a `coordinator`, which declares and discharges each
`transaction`. Those two are loaded only when a client asks for them.

`values`, `composites`, `frames` and `sections` are the codec. The types that it reads and writes
are apart from it, in `value_types`, `fields` and `performatives`, so it can be compiled.
"""
