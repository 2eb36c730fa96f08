"""Short forms for tests with TLS."""

import json
import ssl
from dataclasses import replace

from meshmq import tls
from meshmq.addresses import parse_url
from tests.support.logs import log_of
from tests.support.waiting import eventually


def files_for(node, issued=None) -> tls.Files:
    """What a client needs to trust the node, and to show it this certificate."""
    own = {"cert": str(issued.certificate), "key": str(issued.key)} if issued else {}
    return node.tls_files._replace(**own)


def context_for(node, issued=None) -> ssl.SSLContext:
    return tls.client_context(files_for(node, issued))


def url_for(node, issued=None, **changes) -> str:
    """Return a URL for the node that has TLS files and no password."""
    nobody = {"user": "", "password": "", "tls_files": files_for(node, issued)}
    return replace(parse_url(node.url), **nobody | changes).text()


def events(node, event: str) -> list[dict]:
    lines = (json.loads(line) for line in log_of(node).splitlines() if line.endswith("}"))
    return [line for line in lines if line["event"] == event]


async def logs_reason(node, event: str, words: str) -> None:
    def has_logged() -> bool:
        assert [each for each in events(node, event) if words in each["reason"]], (event, words)
        return True

    await eventually(has_logged)
