"""The replicated state of rules: their definitions, their counters, and the topics seen.

Start with `parts.py` for the definitions, and `apply_commands.py` for the changes to them.
"""
