"""The state as a snapshot stores it, and the code that captures and restores it.

Start with `state_snapshot.py`.
"""
