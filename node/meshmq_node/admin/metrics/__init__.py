"""What `/metrics` shows. Nearly all of it is read from the node's state when it is asked for."""
