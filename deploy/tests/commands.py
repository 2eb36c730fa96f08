"""Running other programs, and waiting for what they do."""

import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CHART = ROOT / "deploy" / "helm" / "meshmq"


def run(*words, given=None, check=True):
    """Run a command and return its output. With `check` off, allow failure and add its stderr."""
    result = subprocess.run(
        list(map(str, words)), input=given or "", capture_output=True, text=True, timeout=1800
    )
    assert not (check and result.returncode), f"{words}\n{result.stdout}{result.stderr}"
    return result.stdout if check else result.stdout + result.stderr


def until(condition, seconds=180):
    """Call `condition` until it returns a true value without failing an assertion."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = condition()
            assert found, f"gave up on {condition}"
            return found
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def say(text):
    print(f"\n{time.strftime('%H:%M:%S')} {text}", end=" ", flush=True)
