"""Keeps a rollout from stopping a ready pod while another pod is not ready.

Kubernetes replaces pods from the highest number down, and waits for each. But in a Parallel
StatefulSet it does not look at those with lower numbers.

    check SECONDS POD...  before an upgrade or a rollback: fails if it would stop such a pod
    hold SECONDS FILE     before this pod stops: waits for the others, which the file lists
"""

import os
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

READY, UNREADY, ABSENT, UNKNOWN = "ready", "not ready", "absent", "not known"
STEADY_S = 10.0  # An election makes healthy nodes unready for less than this long.
POLL_S = 0.5
ANSWER_S = 2.0


def state_of(pod: str) -> str:
    """Tries both schemes, since the upgrade may be the one that turns TLS on or off."""
    host, _, port = pod.partition(":")
    address = host, int(port or 8080)
    # The certificate is not verified: nothing secret is sent, and the upgrade may be changing the
    # certificate authority.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for connection in (
        HTTPConnection(*address, timeout=ANSWER_S),
        HTTPSConnection(*address, timeout=ANSWER_S, context=context),
    ):
        try:
            connection.request("GET", "/readyz")
            if (status := connection.getresponse().status) in (200, 503):
                return READY if status == 200 else UNREADY
        except socket.gaierror as error:
            return ABSENT if error.errno == socket.EAI_NONAME else UNKNOWN
        except (OSError, HTTPException):
            pass
        finally:
            connection.close()
    return UNREADY


def states_of(pods: list[str]) -> list[str]:
    with ThreadPoolExecutor(len(pods)) as pool:
        return list(pool.map(state_of, pods))


def check(seconds: float, pods: list[str]) -> str | None:
    """Return why the rollout may not start. The pods are in order, from number 0.

    A rollout may start if the pods that are down have the highest numbers, as after a bad release,
    since they are then replaced first, and each is waited for.
    """
    deadline, doubted_at = time.monotonic() + seconds, time.monotonic()
    while True:
        states, now = states_of(pods), time.monotonic()
        down = [number for number, state in enumerate(states) if state != READY]
        if not down:
            return None
        if not {READY, UNKNOWN} & set(states[down[0] :]):
            if now - doubted_at >= STEADY_S:
                return None
        elif now < deadline:
            doubted_at = now
        else:
            facts = ", ".join(f"{pods[number]} is {states[number]}" for number in down)
            return (
                f"Nothing was changed, since a rollout would take a second pod: {facts}. "
                "Mend it first, or see 'When a pod is down' in docs/deploying.md."
            )
        time.sleep(POLL_S)


def hold(seconds: float, own: str, listing: Path) -> str | None:
    """Wait for the other pods, while this node goes on voting. On time-out, return the reason."""
    deadline, needed_at = time.monotonic() + seconds, time.monotonic()
    while True:
        others = [pod for pod in listing.read_text().strip().split(",") if pod != own]
        (state, *states), now = states_of([own, *others]), time.monotonic()
        # Uninstalling deletes the Service, and every pod's name with it.
        if set(states) <= {READY} or set(states) == {ABSENT}:
            return None
        if state == READY:
            needed_at = now
        elif now - needed_at >= STEADY_S:
            return None  # This pod is down itself, and replacing it may fix that.
        if now >= deadline:
            return f"Stopping after {seconds:g} s, although another pod is still not ready."
        time.sleep(POLL_S)


if __name__ == "__main__":
    task, limit, *rest = sys.argv[1:]
    if task == "check":
        sys.exit(check(float(limit), rest))
    sys.exit(hold(float(limit), os.environ["MESHMQ_ADVERTISE"], Path(rest[0])))
