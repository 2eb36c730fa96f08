"""The record of what happened to recent messages, which a trace searches.

`message_history.py` writes the record, and `search.py` reads it.
"""
