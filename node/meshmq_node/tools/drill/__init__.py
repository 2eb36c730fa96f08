"""`meshmq drill`: sends numbered messages during faults, and checks that none is lost.

Start at `runner.py`. `local_mesh.py` drills a mesh that it starts and breaks itself, and
`existing_mesh.py` drills one that the user runs. `region_loss.py` ends the former, and is part of
the demo too. `ledger.py` checks the deliveries. `transactions.py` is a drill of its own.
"""
