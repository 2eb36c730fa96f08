"""The exchange workload, and a model of a site that says what must come of it."""
