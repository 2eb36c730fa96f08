"""Forwards persistent messages between sites. The leader does this, from the current state.

Any site-to-site frame may be lost or repeated. Each side keeps reporting what it has committed, and
the other sends whatever is missing, so a new leader or a new route needs nothing but a resend.
Start at forwarder.py.
"""
