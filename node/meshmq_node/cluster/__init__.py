"""How the nodes of one site work together: membership, proposals, the log clock and recovery."""
