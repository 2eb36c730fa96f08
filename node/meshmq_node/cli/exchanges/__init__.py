"""The commands for exchanges and bindings."""
