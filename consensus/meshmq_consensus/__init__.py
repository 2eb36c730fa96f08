"""A replicated log of opaque bytes: Raft, segments, snapshots and membership.

Nothing here awaits or reads a clock. Files are reached through `Disk`, and slow work through
`BackgroundWorker`, so that a simulator can stand in for both.
"""
