"""The web console: its files, and the session that its login starts. See docs/console.md."""
