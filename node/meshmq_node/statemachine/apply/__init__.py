"""The functions that change the state: one for each command, and the steps that they share.

Follow a message through `publish_commands.py` (routed and accepted), `message_lifecycle.py` (stored
in a queue), `dispatch.py` (handed to a consumer) and `consumer_commands.py` (settled).
"""
