"""What AMQP 0-9-1's clients do with queues: declare, purge and delete them, cancel, and get.

The queues are ordinary ones. apply/lifetimes.py ends those that last only while they are used.
"""
