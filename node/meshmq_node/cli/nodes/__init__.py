"""Commands that run a node and show its site. Start at serve.py."""
