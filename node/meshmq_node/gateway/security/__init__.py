"""Authentication and authorization: who a client is, and what it may do.

Start at authenticator.py, which checks credentials, and access.py, which applies a login's rights.
"""
