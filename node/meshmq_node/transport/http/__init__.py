"""What every HTTP route shares: limits, logins, errors, and messages as headers.

Start with `web.py`, which builds the application, and then read `auth.py`.
"""
