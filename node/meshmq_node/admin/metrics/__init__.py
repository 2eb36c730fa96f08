"""Prometheus metrics, nearly all read from the node's state at each scrape. Start with route.py."""
