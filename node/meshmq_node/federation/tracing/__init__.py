"""Traces where a message went across sites, and where one would go. Start at tracer.py."""
