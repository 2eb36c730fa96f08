"""The scenarios of `meshmq demo`, each measured on real processes. Start at `runner.py`."""
