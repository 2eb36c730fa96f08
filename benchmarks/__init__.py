"""Measures MeshMQ against its targets. Run `python -m benchmarks --help` in the checkout.

Start at `__main__.py`, which lists every benchmark. `table.py` compares MeshMQ with other brokers,
under the load of `eventload.c`. `site.py` starts the nodes, and `results.py` defines what a
benchmark takes and returns.
"""
