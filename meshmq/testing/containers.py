"""A node in a container, through testcontainers: pip install "meshmq[containers]"."""

import secrets
from typing import Any, Self

from testcontainers.core.container import DockerContainer

from meshmq.addresses import Address
from meshmq.testing.broker import Broker, wait_until_ready

_PORTS = 5550, 8080, 1883, 5672


class MeshMQContainer(DockerContainer):
    """One node in a container. `image` must have been built from deploy/Dockerfile.

    `password` is the admin's, and is random by default. Other options go to DockerContainer.
    """

    def __init__(self, image: str, password: str | None = None, **options: Any) -> None:
        super().__init__(image, **options)
        self._password = password or secrets.token_hex(16)
        self.with_exposed_ports(*_PORTS)
        self.with_env("MESHMQ_ADMIN_PASSWORD", self._password)
        self.with_env("MESHMQ_SECRET", secrets.token_hex(16))

    @property
    def broker(self) -> Broker:
        """The started node's addresses and password."""
        host = self.get_container_host_ip()
        native, *rest = (Address(host, int(self.get_exposed_port(port))) for port in _PORTS)
        return Broker((native,), rest[0], rest[1], rest[2], self._password)

    def start(self) -> Self:
        """Return once the node is ready. Raises MeshMQError."""
        super().start()
        try:
            wait_until_ready(self.broker.http, self._log_tail_if_exited)
        except BaseException:
            self.stop()
            raise
        return self

    def _log_tail_if_exited(self) -> str | None:
        container = self.get_wrapped_container()
        container.reload()
        return container.logs(tail=5).decode() if container.status == "exited" else None
