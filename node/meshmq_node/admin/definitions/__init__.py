"""A site's definitions as a file: reading it, writing it, and applying it."""
