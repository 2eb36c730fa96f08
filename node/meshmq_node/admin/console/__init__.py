"""Serves the web console. See docs/console.md.

Start with files.py, which serves `static/`. session.py handles logging in and out.
"""
