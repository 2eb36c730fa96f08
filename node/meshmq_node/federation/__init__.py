"""Guaranteed forwarding between sites. It is the leader's job, and it works from current state.

Any letter may be lost or repeated. Each side keeps saying what it has committed, and the other
sends whatever is missing, so a new leader or a new route needs nothing but a resend.
"""
