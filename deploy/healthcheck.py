"""Exits with 0 if the node in this container is ready.

The node's address and TLS setting are read from environment variables, never from flags or files.
"""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

host, port = os.environ.get("MESHMQ_HOST", ""), os.environ.get("MESHMQ_HTTP_PORT", "")
loopback_for = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
address = loopback_for.get(host, host), int(port) if port.isdigit() else 8080
if os.environ.get("MESHMQ_TLS_CERT"):
    # The certificate is not verified: nothing secret is sent, and it may not name this address.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = HTTPSConnection(*address, timeout=4, context=context)
else:
    connection = HTTPConnection(*address, timeout=4)
try:
    connection.request("GET", "/readyz")
    answer = connection.getresponse()
except OSError as error:
    sys.exit(f"The node does not answer: {error}")
print(answer.read().decode())
sys.exit(answer.status != 200)
