"""Commands for the links between sites and the policy on them. Start at mesh.py."""
