"""The record of what happened to recent messages, which a trace searches."""
