"""Serves the consumers of remote queues. Only the home site's log records them.

A consumer's node keeps one session with one node of the home site, which binds an ordinary
consumer for it. The session carries their requests and deliveries in order, and has a lease. The
consumer's node gives up first when the lease is not renewed, so its clients are told that they are
inactive before the home activates others. Start at service.py.
"""
