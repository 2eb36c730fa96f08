"""Reading queued and logged messages back from disk, a slice at a time, to look inside them."""
