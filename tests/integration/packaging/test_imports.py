"""What an import loads when it runs. `make lint` checks the directions of imports."""

import subprocess
import sys

from tests.support.paths import ROOT

PACKAGES = {"meshmq", "meshmq_consensus", "meshmq_mesh", "meshmq_node"}


def test_importing_the_client_loads_no_server_code():
    program = "import sys, meshmq; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    loaded = {name.partition(".")[0] for name in output.split()}
    assert loaded & {*PACKAGES, "aiohttp", "click", "pysyncobj", "structlog"} == {"meshmq"}
