"""Commands for rules, receivers, topic templates and the catalogue. Start at rule.py."""
