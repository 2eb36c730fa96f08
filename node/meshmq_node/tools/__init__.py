"""The demo, the drill and the benchmark, with the local mesh and the API client that they use.

In each of `demo/`, `drill/` and `bench/`, start at `runner.py`. `local/` starts nodes as child
processes. The modules beside them are shared with the command line, which is in `cli/`.
"""
