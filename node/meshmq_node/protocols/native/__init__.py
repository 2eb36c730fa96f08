"""The native protocol. Its codec is `meshmq.wire`, which the client shares."""
