"""A node in a container, through testcontainers: pip install "meshmq[containers]"."""

import secrets
from typing import Any, Self

from testcontainers.core.container import DockerContainer

from meshmq.addresses import Address
from meshmq.testing.broker import Broker, wait_until_ready

_PORTS = 5550, 8080, 1883, 5672


class MeshMQContainer(DockerContainer):
    """`image` is one that was built from deploy/Dockerfile."""

    def __init__(self, image: str, password: str | None = None, **options: Any) -> None:
        super().__init__(image, **options)
        self._password = password or secrets.token_hex(16)
        self.with_exposed_ports(*_PORTS)
        self.with_env("MESHMQ_ADMIN_PASSWORD", self._password)
        self.with_env("MESHMQ_SECRET", secrets.token_hex(16))

    @property
    def broker(self) -> Broker:
        host = self.get_container_host_ip()
        native, *rest = (Address(host, int(self.get_exposed_port(port))) for port in _PORTS)
        return Broker((native,), rest[0], rest[1], rest[2], self._password)

    def start(self) -> Self:
        """Return once the node is ready. Raises MeshMQError."""
        super().start()
        try:
            wait_until_ready(self.broker.http, self._last_words)
        except BaseException:
            self.stop()
            raise
        return self

    def _last_words(self) -> str | None:
        container = self.get_wrapped_container()
        container.reload()
        return container.logs(tail=5).decode() if container.status == "exited" else None
