"""After a disaster: backups, restoring one, reviving a site, and checking a node's files."""
