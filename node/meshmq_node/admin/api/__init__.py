"""The routes of /api/v1, and their OpenAPI document.

Start with calls.py, which says how to add a route. http_server.py serves the routes over HTTP, and
each `*_routes.py` module declares those of one subject.
"""
