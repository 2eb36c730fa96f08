"""A whole node with no I/O, and the tasks that it has while it leads. Start at node.py."""
