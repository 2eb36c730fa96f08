"""Runs a mesh of real node processes on this machine, for demos, drills, tests and benchmarks.

async with LocalMesh(folder) as mesh:
    eu = mesh.add_site("eu", nodes=3)
    us = mesh.add_site("us", nodes=1, link_to=eu)
    await mesh.start()
    await (await eu.leader()).kill()
"""

from node.local.launcher import LocalMesh, LocalSite
from node.local.polling import LaunchError, wait_for
from node.local.ports import Ports
from node.local.process import LocalNode
from node.local.relay import Relay

__all__ = ["LaunchError", "LocalMesh", "LocalNode", "LocalSite", "Ports", "Relay", "wait_for"]
