"""Users, profiles, and the rights that follow from them. Start with `rights.py`."""
