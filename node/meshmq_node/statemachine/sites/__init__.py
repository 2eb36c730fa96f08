"""What this site stores about the other sites, including the outbox for each."""
