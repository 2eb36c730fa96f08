"""Reads values out of events, and builds topics from them. Nodes and clients share this package.

Start with `levels.Template`, which renders an `events.Event`.
"""
