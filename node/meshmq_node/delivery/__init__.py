"""Hands messages to the consumers and subscribers that are connected to this node."""
