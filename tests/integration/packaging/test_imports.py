"""What an import loads when it runs. `make lint` checks the directions of imports."""

import re
import subprocess
import sys

from tests.support.admin import put_queue
from tests.support.logs import log_of
from tests.support.paths import ROOT

PACKAGES = {"meshmq", "meshmq_consensus", "meshmq_mesh", "meshmq_node"}
# What a node loads only when a client first needs it, if ever, so that an idle one is under 60 MB.
NOT_IN_AN_IDLE_NODE = (
    *("meshmq.client", "meshmq_node.protocols.amqp", "meshmq_node.protocols.mqtt"),
    *("meshmq_node.admin.semp.resolver", "meshmq_node.cluster.recovery.salvage"),
    *("meshmq_node.rules.worker", "meshmq_node.tools.api_client"),
    *("argon2", "chardet", "jmespath", "jwt", "pamqp", "prometheus_client", "tomli_w", "yaml"),
)


def test_importing_the_client_loads_no_server_code():
    program = "import sys; from meshmq import *; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    loaded = {name.partition(".")[0] for name in output.split()}
    assert loaded & {*PACKAGES, "aiohttp", "click", "pysyncobj", "structlog"} == {"meshmq"}


async def test_an_idle_node_loads_nothing_that_only_some_clients_need(mesh):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    node.environment["PYTHONPROFILEIMPORTTIME"] = "1"  # Python then logs each import.
    await node.start()
    await put_queue(node, "orders", "orders/>")
    loaded = re.findall(r"^import time:.*\| +(\S+)$", log_of(node), re.MULTILINE)
    assert "meshmq_node.server.wiring" in loaded
    assert [name for name in loaded if name.startswith(NOT_IN_AN_IDLE_NODE)] == []
