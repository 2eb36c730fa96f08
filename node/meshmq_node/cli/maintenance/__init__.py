"""Commands for definitions, backups and a site's recovery. Start at definitions.py."""
