"""Helpers that the tests share: protocol clients, fault injection and in-memory nodes.

Start at admin.py for the HTTP API, load.py for traffic, and waiting.py for conditions.
"""
