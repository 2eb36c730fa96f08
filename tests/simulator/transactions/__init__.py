"""The runs in which clients of a tenant of their own consume and publish in transactions."""
