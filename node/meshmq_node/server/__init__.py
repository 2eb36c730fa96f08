"""The node as a process: its event loop, threads and wiring. Start at server.py."""
