"""Checks clients' OAuth tokens against the keys that their issuer publishes."""
