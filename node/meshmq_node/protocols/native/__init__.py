"""The native protocol. Start at handler.py. The codec is `meshmq.wire`, shared with clients."""
