"""Measures MeshMQ against its targets. Run `python -m benchmarks --help` in the checkout."""
