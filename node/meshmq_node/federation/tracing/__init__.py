"""Where a message went, and where one would go."""
