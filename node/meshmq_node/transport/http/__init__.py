"""What every HTTP route shares: limits, logins, errors, and messages as headers."""
