"""The URL of an HTTP proxy, as a setting gives it."""

from urllib.parse import urlsplit


def read_proxy(text: str) -> str:
    """As for curl, the scheme may be left out. Raises ValueError, which never quotes the URL."""
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.path.strip("/") or parts.query or parts.fragment:
        raise ValueError("Write it as http://[USER:PASSWORD@]HOST:PORT, and escape / ? # as %XX.")
    return url
