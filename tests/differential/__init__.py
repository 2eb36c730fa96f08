"""Sends the same AMQP 0-9-1 operations to MeshMQ and to RabbitMQ, and compares all that comes back.

    generator.py    draws the next operation
    wrong.py        the mistakes that it draws from
    scripts.py      fixed sequences
    picture.py      follows what exists, and rules out steps whose result a race would decide
    side.py         applies an operation to one broker, and waits until that broker is at rest
    comparison.py   runs both sides in step, and shrinks a sequence that shows a difference
    deliberate.py   the differences that docs/rabbitmq-differences.md explains
    planted.py      false differences, which show that real ones would be found

See docs/rabbitmq-differences.md for how to run it.
"""
