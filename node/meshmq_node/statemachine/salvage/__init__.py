"""Takes in the messages that only an earlier generation of the site had, each once.

cluster/recovery/salvage.py finds them in an old node's folder.
"""
