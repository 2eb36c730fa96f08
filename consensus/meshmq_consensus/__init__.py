"""A replicated log of opaque bytes: Raft, segments, snapshots and membership.

Start with `replica`, the interface that the node uses. `leader`, `follower` and `elections` are its
roles, `engine` wraps PySyncObj, and `store` and `log` keep the files.

Nothing here awaits or reads a clock. Files are reached through `Disk`, and slow work through
`BackgroundWorker`, so that a simulator can stand in for both.
"""
