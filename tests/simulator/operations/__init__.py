"""A world of operators: every management command, several tenants, restores and recoveries."""
