"""Simulated operators: every management command, several tenants, restores and recoveries.

Start at world.py. scenarios.py decides what happens, and checks.py checks each log entry.
"""
