"""The image under test, built from this checkout."""

import os
import secrets

import pytest
from commands import ROOT, run

_BUILD_ARGUMENTS = "BASE_IMAGE", "MESHMQ_COMPILE"


@pytest.fixture(scope="session")
def image():
    tag = f"meshmq-test:{secrets.token_hex(4)}"
    given = [f"--build-arg={each}" for each in _BUILD_ARGUMENTS if os.environ.get(each)]
    run("docker", "build", "--file", ROOT / "deploy/Dockerfile", "--tag", tag, *given, ROOT)
    yield tag
    run("docker", "image", "rm", "--no-prune", tag, check=False)
