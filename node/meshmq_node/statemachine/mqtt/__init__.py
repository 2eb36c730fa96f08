"""The part of the replicated state that MQTT needs: sessions, wills and retained messages.

Start with `session_table.py` for the data, and `apply_commands.py` for the changes to it.
"""
