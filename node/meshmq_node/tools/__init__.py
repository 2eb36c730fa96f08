"""The demo, the drill and the benchmark, with the local mesh and the API client that they use."""
