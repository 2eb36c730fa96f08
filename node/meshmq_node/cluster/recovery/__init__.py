"""Disaster recovery: backups, restoring one, recovering from quorum loss, and checking files.

Start at offline.py, which replays a stopped node's log.
"""
