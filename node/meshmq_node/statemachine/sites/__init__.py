"""What this site stores about the other sites, including outboxes. Start with `remote_sites.py`."""
