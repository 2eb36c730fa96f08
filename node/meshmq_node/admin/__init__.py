"""The management service, and its HTTP face."""
