"""`meshmq bench`: traffic at full speed, with every delivery checked. Start at `runner.py`."""
