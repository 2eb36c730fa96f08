"""Commands that try out and measure a mesh: demo, drill and bench. The work is in tools/."""
