"""Removes from the site, one at a time, the nodes whose pods an upgrade is about to delete."""

import os
import socket
import sys
import time

from meshmq.errors import MeshMQError
from meshmq_node.tools.api_client import Api, path_of

NODES_MAX = 5
PATIENCE_S = 120

release, domain, replicas = sys.argv[1], sys.argv[2], int(sys.argv[3])
surplus = [f"{release}-{number}" for number in reversed(range(replicas, NODES_MAX))]


def has_pod(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(f"{name}.{domain}", None))
    except socket.gaierror as error:
        return error.errno != socket.EAI_NONAME


is_needed = any(map(has_pod, surplus))
deadline = time.monotonic() + PATIENCE_S
while True:
    try:
        api = Api(os.environ["MESHMQ_URL"])
        site = api.get("/api/v1/site")
        listed = [name for name in surplus if any(node["name"] == name for node in site["nodes"])]
        if listed:
            is_needed = True
            api.request("DELETE", path_of("site/nodes", listed[0]))
            print(f"Removed {listed[0]}.", flush=True)
            continue
        if not (is_needed and site["stale"]):
            break
    except MeshMQError as error:
        print(error, flush=True)
        if not is_needed:  # Do not block an upgrade that may be the fix for a site that is down.
            break
    if time.monotonic() > deadline:
        sys.exit("The site could not be shrunk, so no pod is deleted. Mend it, and upgrade again.")
    time.sleep(1)
