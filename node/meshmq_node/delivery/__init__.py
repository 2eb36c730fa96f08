"""Hands messages to the consumers and subscribers that are connected to this node.

Start at consumers.py for persistent messages from queues, and at fan_out.py for direct messages.
"""
