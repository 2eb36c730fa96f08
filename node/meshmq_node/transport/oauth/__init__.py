"""Checks clients' OAuth tokens against their issuer's public keys. Start with `tokens.py`."""
