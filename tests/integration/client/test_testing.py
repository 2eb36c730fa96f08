"""`meshmq.testing`, as its users meet it."""

import re
import socket
import subprocess
import sys

import pytest

import meshmq
from meshmq.testing import running_site
from tests.support.paths import ROOT


def test_the_documented_test_passes_with_either_fixture(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "testing.md").read_text("utf-8")
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "test_node.py").write_text(program)
    (tmp_path / "test_site.py").write_text(program.replace("meshmq_node", "meshmq_site"))
    monkeypatch.setenv("MESHMQ_PEER_PORT", "meant for another node")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # They could change what it prints.
    command = sys.executable, "-m", "pytest", "-q"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert "2 passed" in result.stdout, result.stdout


def test_errors_keep_their_codes_and_nothing_is_left_running():
    with running_site() as broker, pytest.raises(meshmq.MeshMQError) as caught:
        broker.depth("a/b c")
    assert caught.value.code == "queue-not-found"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((broker.http.host, broker.http.port))


@pytest.mark.parametrize(("options", "reason"), [((2,), "1, 3 or 5"), ((1, ["--no"]), "--no")])
def test_a_site_that_cannot_start_says_why(options, reason):
    with pytest.raises(meshmq.MeshMQError, match=reason), running_site(*options):
        pass
