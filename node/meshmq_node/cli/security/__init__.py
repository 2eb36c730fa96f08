"""Commands for tenants, users, clients, the audit log and certificates. Start at user.py."""
