"""How the nodes of one site work together: membership, proposals, the log clock and recovery.

Start at batching.py, which takes a command to the log; admission.py and pacing.py decide when it
may go. founding.py finds a new node its site, and message_reader.py reads messages back from the
log.
"""
