"""Runs the real consensus, broker and mesh cores from one seed, on a simulated machine park."""
