"""The image under test, built from this checkout."""

import os
import secrets

import pytest
from commands import ROOT, run


@pytest.fixture(scope="session")
def image():
    tag = f"meshmq-test:{secrets.token_hex(4)}"
    base = ["--build-arg", "BASE_IMAGE"] if os.environ.get("BASE_IMAGE") else []
    run("docker", "build", "--file", ROOT / "deploy/Dockerfile", "--tag", tag, *base, ROOT)
    yield tag
    run("docker", "image", "rm", "--no-prune", tag, check=False)
