"""Creates the sample queues through each given node, and waits until every region knows them."""

import subprocess
import sys
import time
from pathlib import Path

from meshmq.errors import MeshMQError
from meshmq_node.tools.api_client import Api

PATIENCE_S = 120

nodes = sys.argv[1:]


def reaches_every_region(node: str) -> bool:
    try:
        queues = Api(node).get("/api/v1/routes/orders/any")["queues"]
    except MeshMQError as error:
        print(error, flush=True)
        return False
    return len({queue["site"] for queue in queues if queue["delivered"]}) >= len(nodes)


for node in nodes:
    definitions = Path(__file__).with_suffix(".yaml")
    if status := subprocess.call(["meshmq", "apply", definitions, "--url", node]):
        sys.exit(status)

# A message published before then would be queued only in the regions whose subscriptions its own
# region has received.
deadline = time.monotonic() + PATIENCE_S
while not all(map(reaches_every_region, nodes)):
    if time.monotonic() > deadline:
        sys.exit("The regions are not all linked. `meshmq link list`, in us1 or ap1, says why.")
    time.sleep(0.5)
