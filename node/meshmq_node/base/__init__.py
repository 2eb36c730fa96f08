"""Small modules that every layer may use: settings, logs, memory, selectors and mappings.

Start with `settings.py`, which lists how a node can be set up.
"""
