"""AMQP 1.0, as docs/amqp.md describes it. Nothing here does I/O."""
