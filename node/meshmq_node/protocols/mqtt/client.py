"""The state that the parts of one MQTT connection share, once its client has logged in."""

from collections.abc import Callable
from dataclasses import dataclass

from meshmq.errors import Problem
from meshmq_node.delivery.mqtt_sessions import Attachment
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.mqtt.encoding import Dialect
from meshmq_node.statemachine.commands import Barrier
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.mqtt.commands import MqttCommand
from meshmq_node.transport.protocol_handler import ClientSocket


@dataclass(slots=True)
class Client:
    gateway: Gateway
    socket: ClientSocket
    dialect: Dialect
    login: Login
    attachment: Attachment
    is_persistent: bool  # Whether the session outlasts the connection.
    resume: Callable[[], None]
    holds: int = 0  # While this is above zero, the client's next packet must wait.
    awaited: int = 0  # How many answers from the log the client is waiting for.
    is_connected: bool = False  # True from the CONNACK until the connection ends.
    is_lost: bool = False  # The connection has ended with no normal DISCONNECT.

    def end(self, problem: Problem) -> None:
        self.attachment.ended(problem)

    def hold(self) -> None:
        self.holds += 1

    def release(self) -> None:
        self.holds -= 1
        self.resume()

    def commit(self, command: MqttCommand | Barrier, done: Callable[[Result], None]) -> None:
        """Submit a command, and call `done` with its result. A failure ends the connection.

        Callbacks come in the order in which the client's commands and messages were submitted.
        """

        def committed(result: Result) -> None:
            self.awaited -= 1
            done(result)

        self.awaited += 1
        self.gateway.sessions.submit(self.attachment, command, committed)
