"""Runs in which the first site has a standby in another region, which an operator promotes."""
