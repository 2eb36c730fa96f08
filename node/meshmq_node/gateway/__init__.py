"""The one interface that protocols use, with logins and rights. Start at gateway.py."""
