"""Runs a mesh of real node processes on this machine, for demos, drills, tests and benchmarks.

async with LocalMesh(folder) as mesh:
    eu = mesh.add_site("eu", nodes=3)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    await (await eu.leader()).kill()
"""

from meshmq_node.tools.local.launcher import LocalMesh, LocalSite
from meshmq_node.tools.local.polling import LaunchError, wait_for
from meshmq_node.tools.local.ports import Ports
from meshmq_node.tools.local.process import LocalNode
from meshmq_node.tools.local.relay import Relay

__all__ = ["LaunchError", "LocalMesh", "LocalNode", "LocalSite", "Ports", "Relay", "wait_for"]
