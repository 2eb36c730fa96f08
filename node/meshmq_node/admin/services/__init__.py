"""The management operations that the API, SEMP and files of definitions share.

Start with management.py, through which every operation reads and commits, and then queues.py, which
is a typical service. Nothing here imports the other folders of `admin/`.
"""
