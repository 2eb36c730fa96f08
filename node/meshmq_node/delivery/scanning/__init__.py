"""Reads queued and logged messages back from disk, a slice at a time, to look inside them.

Start at walk.py, which the browsing and replay jobs are built on.
"""
