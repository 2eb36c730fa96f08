"""A deterministic simulator, which runs real nodes on a simulated clock, network and disk.

One seed decides a whole run. Start at world.py, which builds the sites, injects faults.py's faults
and applies checks.py's invariants. runner.py runs one seed, and mutants.py holds the deliberate
bugs that the checks must catch.
"""
