"""Reading values out of events, and building topics from them. Nodes and clients share it."""
