"""Serves one native connection: it decodes frames and passes them to the gateway. No I/O."""

from collections.abc import Callable
from functools import partial
from typing import Final

from meshmq import wire
from meshmq.envelope_bytes import size_of
from meshmq.errors import (
    MeshMQError,
    Problem,
    Refused,
    body_too_large,
    invalid,
    outcome_unknown,
)
from meshmq.framing import FrameTooLarge
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.subscribers import Subscriber
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.gateway.transactions import OpenTransaction
from meshmq_node.protocols.native.deliveries import Stream
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.commands import ProducerSequence
from meshmq_node.transport.protocol_handler import LOGIN_S_MAX, ClientSocket

STREAMS_MAX: Final = 100_000
_MANAGING_MAX: Final = 64
_OUTPUT_BYTES_MAX: Final = 96 * 2**20  # With this much unwritten, the client has stopped reading.

_PUBLISHING: Final = wire.Publish, wire.PublishDirect, wire.Commit
_WITH_MESSAGES: Final = wire.Publish, wire.PublishDirect
Manage = Callable[[Login, wire.Manage, Callable[[wire.Done], None]], None]


def _message_bytes(frame: wire.ClientFrame) -> int:
    return size_of(frame.envelopes) if isinstance(frame, _WITH_MESSAGES) else 0


def _not_a_consumer(stream: int) -> Problem:
    message = f"Stream {stream} is not an open consumer, so nothing was settled."
    return Problem("stale-consumer-epoch", message, "Stop working on its messages.")


class NativeHandler:
    def __init__(
        self, gateway: Gateway, socket: ClientSocket, heartbeat_timeout_s: float, manage: Manage
    ) -> None:
        self.socket = socket
        self.streams: dict[int, Subscriber | Binding] = {}
        self.is_over = False
        self.client: ClientKey = SITE
        self._gateway = gateway
        self._manage = manage
        self._managing = 0
        self._reader = wire.reader()
        self._timeout_s = heartbeat_timeout_s
        self._hello: wire.Hello | None = None
        self._login: Login | None = None
        self._held: wire.ClientFrame | None = None  # A frame that waits for room in the log.
        self._held_bytes = 0
        self._transaction: OpenTransaction | None = None
        # Silence is counted in ticks, so that a node that was frozen does not blame its clients.
        self._silent_s = 0.0
        self._age_s = self._warn_at_s = 0.0
        self._refused_end = 0  # After the last sequence that was refused without the log.
        self._has_used_log = False  # Until this is true, a flush needs no quorum.
        socket.write(self._reader.preamble)

    def send(self, frame: wire.Frame) -> None:
        if not self.is_over:
            self.socket.write(wire.encode(frame))

    def stream_ended(self, number: int, problem: Problem) -> None:
        self.streams.pop(number, None)
        self.send(wire.Done(number, problem))

    @property
    def input_bytes(self) -> tuple[int, int]:
        return self._held_bytes + self._reader.unread, self._held_bytes + self._reader.wanted

    def receive(self, data: bytes) -> None:
        self._silent_s = 0.0
        self._reader.feed(data)
        self.resume()

    def resume(self) -> None:
        try:
            while not self.is_over and (frame := self._next_frame()) is not None:
                if self._login is not None and self._must_wait(frame):
                    # The frame is held here and not in the batcher, so that it is dropped with the
                    # connection if the client moves to another node.
                    self._held, self._held_bytes = frame, _message_bytes(frame)
                    self.socket.pause()
                    return
                if self._login is not None:
                    self._handle(self._login, frame)
                elif isinstance(frame, wire.Hello) and self._hello is None:
                    self._start_handshake(frame)
                elif not isinstance(frame, wire.Heartbeat):
                    raise invalid("frame", "Send one Hello first, and wait for the Welcome.")
        except FrameTooLarge as excess:
            too_large = body_too_large(excess.frame_bytes, self._gateway.body_bytes_max)
            self._gateway.publishers.counts.refused[too_large.code] += self._login is not None
            self.end(too_large if self._login else excess.problem, retry=False)
        except MeshMQError as error:
            self.end(error.problem, retry=False)

    def _must_wait(self, frame: wire.ClientFrame) -> bool:
        if not isinstance(frame, _PUBLISHING) or not self._gateway.is_full(self.client):
            return False
        is_direct = isinstance(frame, wire.PublishDirect)
        return not is_direct or self._gateway.may_need_log(_message_bytes(frame))

    def _next_frame(self) -> wire.ClientFrame | None:
        held, self._held, self._held_bytes = self._held, None, 0
        if held is not None or (payload := self._reader.take()) is None:
            return held
        return wire.decode(wire.client_frames, payload)

    def tick(self, *, is_reading: bool) -> None:
        """Call once each heartbeat interval."""
        self._age_s += wire.HEARTBEAT_INTERVAL_S
        self._silent_s += wire.HEARTBEAT_INTERVAL_S if is_reading else 0.0
        if self._login is None:
            if self._age_s > LOGIN_S_MAX:
                message = f"The login did not finish within {LOGIN_S_MAX:g} s."
                self.end(Problem("login-timeout", message), retry=True)
        elif self._silent_s > self._timeout_s:
            message = (
                f"The client was silent for {self._timeout_s:g} s, so its consumers were replaced."
            )
            remedy = "Do not block the event loop, or raise heartbeat_timeout."
            self.end(Problem("heartbeat-timeout", message, remedy), retry=True)
        elif self.socket.unwritten_bytes > _OUTPUT_BYTES_MAX:
            self.end(
                Problem("client-too-slow", "The client does not read its answers."), retry=True
            )
        else:
            self.send(wire.Heartbeat(self._gateway.can_commit, self._gateway.standby_problem))

    def end(self, problem: Problem, *, retry: bool) -> None:
        self.send(wire.Goodbye(problem, retry))
        self.disconnected()
        self.socket.close()

    def disconnected(self) -> None:
        self.is_over, self._held, self._held_bytes = True, None, 0
        # Free the buffer, because callbacks may keep this handler alive.
        self._reader = wire.reader()
        self._gateway.access.leave(self)
        if self._transaction is not None:
            self._gateway.transactions.roll_back(self._transaction)
            self._transaction = None
        for number in list(self.streams):
            self._cancel(number, None, None)

    def _start_handshake(self, hello: wire.Hello) -> None:
        gateway, self._hello = self._gateway, hello
        if hello.heartbeat_timeout_ms:
            self._timeout_s = max(hello.heartbeat_timeout_ms / 1000, 1.0)

        def checked(login: Login | Problem) -> None:
            if self.is_over:
                return
            if isinstance(login, Problem):
                is_final = login.code == "login-failed" or (
                    gateway.is_ready and login.code not in wire.PASSING_LOGIN_CODES
                )
                self.end(login, retry=not is_final)
                return
            end = partial(self.end, retry=False)
            if problem := gateway.access.enter(self, login, end, "native", self.socket.peer):
                self.end(problem, retry=problem.code != "login-failed")
                return
            self._login, self.client = login, login.client
            self._reader.frame_bytes_max = gateway.body_bytes_max + wire.FRAME_OVERHEAD_BYTES
            names, timeout_ms = (gateway.site_name, gateway.node_name), int(self._timeout_s * 1000)
            limits = gateway.body_bytes_max, timeout_ms
            self.send(wire.Welcome(*names, *limits, gateway.inbox_prefix(login), True))

        given = hello.user, hello.password, hello.tenant, hello.client_id
        peer = self.socket.source, self.socket.certificate_name
        gateway.log_in(Credentials(*given, *peer, protocol="native"), checked)

    def _handle(self, login: Login, frame: wire.ClientFrame) -> None:
        gateway, adds_to_log = self._gateway, True
        match frame:
            case wire.Publish():
                self._publish(login, frame)
            case wire.Settle():
                self._settle(frame)
            case wire.PublishDirect():
                refusals: dict[int, Problem] = {}
                adds_to_log = gateway.publishers.publish_direct(
                    login, frame.envelopes, refusals=refusals
                )
                if refusals and self._age_s >= self._warn_at_s:
                    self._warn_at_s = self._age_s + 1
                    self.send(wire.Done(0, next(iter(refusals.values()))))
            case wire.Heartbeat():
                adds_to_log = False
            case wire.StageMessages():
                transaction, adds_to_log = self._open_transaction(login), False
                gateway.transactions.publish(
                    transaction, frame.envelopes, mandatory=frame.mandatory
                )
            case wire.StageAcks():
                self._stage_acks(self._open_transaction(login), frame)
                adds_to_log = False
            case wire.Commit():
                self._commit(login, frame)
            case wire.Rollback():
                gateway.transactions.roll_back(self._open_transaction(login))
                self._transaction, adds_to_log = None, False
            case wire.Rewind():
                self._rewind(frame)
            case wire.Subscribe() | wire.Consume():
                self._open_stream(login, frame)
                adds_to_log = isinstance(frame, wire.Consume)
            case wire.Cancel():
                adds_to_log = isinstance(self.streams.get(frame.stream), Binding)
                self._cancel(frame.stream, self._done_callback(frame.request), frame.seen)
            case wire.Manage():
                self._start_managing(login, frame)
            case wire.Flush():
                adds_to_log = self._has_used_log
                self._flush(login, frame.request)
            case wire.Hello():
                raise invalid("frame", "A connection takes only one Hello.")
        self._has_used_log |= adds_to_log
        if adds_to_log and gateway.is_full(self.client):
            self.socket.pause()

    def _done_callback(self, request: int) -> Callable[[Problem | None], None]:
        return lambda problem: self.send(wire.Done(request, problem))

    def _flush(self, login: Login, request: int) -> None:
        if not self._has_used_log:
            self.send(wire.Done(request))
        elif self._gateway.has_quorum:
            self._gateway.flush(login, self._done_callback(request))
        else:
            self.send(wire.Done(request, outcome_unknown("The node has no quorum")))

    def _publish(self, login: Login, frame: wire.Publish) -> None:
        if not isinstance(sequence := self._admit(frame, len(frame.envelopes)), Problem):
            self._gateway.publishers.publish(
                login,
                frame.envelopes,
                self._answer,
                producer_sequence=sequence,
                mandatory=frame.mandatory,
            )

    def _open_transaction(self, login: Login) -> OpenTransaction:
        if self._transaction is None:
            self._transaction = self._gateway.transactions.begin(login)
        return self._transaction

    def _stage_acks(self, transaction: OpenTransaction, frame: wire.StageAcks) -> None:
        transactions = self._gateway.transactions
        if isinstance(binding := self.streams.get(frame.stream), Binding):
            ack = wire.MessageDisposition.ACK
            transactions.settle(transaction, binding, frame.epoch, ack, frame.ranges)
        else:
            transactions.fail(transaction, _not_a_consumer(frame.stream))

    def _commit(self, login: Login, frame: wire.Commit) -> None:
        transaction = self._open_transaction(login)
        sequence = self._admit(frame, transaction.sequence_count)
        self._transaction = None
        if isinstance(sequence, Problem):
            self._gateway.transactions.fail(transaction, sequence)
            self._gateway.transactions.roll_back(transaction)
        else:
            self._gateway.transactions.commit(transaction, self._answer, sequence)

    def _rewind(self, frame: wire.Rewind) -> None:
        binding, queues = self.streams.get(frame.stream), self._gateway.queues
        is_done = isinstance(binding, Binding) and queues.rewind(binding, frame.epoch, frame.kept)
        self.send(wire.Rewound(frame.stream, frame.epoch, is_done))

    def _admit(self, frame: wire.Publish | wire.Commit, count: int) -> ProducerSequence | Problem:
        """Return the numbers under which the log is to take these messages, or answer why not."""
        if not 0 <= frame.sequence - frame.floor <= wire.UNANSWERED_MAX - count:
            raise invalid(
                "frame",
                f"A sequence must be from its floor to {wire.UNANSWERED_MAX:,} above it.",
                "Wait for receipts before publishing more.",
            )
        self._gateway.wake()
        # A resend may have been stored, and no answer may overtake one that the log still owes.
        is_new = not frame.age_ms and frame.sequence in (frame.floor, self._refused_end)
        if is_new and (problem := self._gateway.standby_problem) is not None:
            self._refused_end = frame.sequence + count
            self._gateway.publishers.counts.refused[problem.code] += count
            self._answer([wire.Outcome(frame.sequence, count, problem)])
            return problem
        # The log takes no message after a gap, so it is told that the refused ones were answered.
        floor = max(frame.floor, min(self._refused_end, frame.sequence))
        since_ms = max(self._gateway.wall_ms, self._gateway.log_time_ms) - frame.age_ms
        producer = self._hello.producer if self._hello else b""
        is_first = not frame.age_ms and self._gateway.site_version > 1
        return ProducerSequence(producer, frame.sequence, floor, since_ms, is_first)

    def _answer(self, outcomes: list[wire.Outcome] | Problem) -> None:
        if isinstance(outcomes, Problem):
            self.end(outcomes, retry=True)  # The client learns the outcome when it resends.
        else:
            self.send(wire.Receipts(outcomes))

    def _settle(self, frame: wire.Settle) -> None:
        done = self._done_callback(frame.request) if frame.request else None
        if isinstance(binding := self.streams.get(frame.stream), Binding):
            self._gateway.queues.settle(binding, frame.epoch, frame.verdict, frame.ranges, done)
        elif done is not None:
            done(_not_a_consumer(frame.stream))

    def _open_stream(self, login: Login, frame: wire.Subscribe | wire.Consume) -> None:
        if frame.request in self.streams:
            raise invalid("frame", f"Stream {frame.request} is open already.")
        stream = Stream(self, self._gateway, self.socket, frame.request)
        try:
            if len(self.streams) >= STREAMS_MAX:
                raise Refused(problems.too_many("streams on a connection", STREAMS_MAX))
            self.streams[frame.request] = (
                self._gateway.subscribe(login, frame.subscriptions, stream, stream.started)
                if isinstance(frame, wire.Subscribe)
                else self._gateway.queues.bind(
                    login,
                    frame.queue,
                    frame.credit,
                    stream,
                    selector=frame.selector,
                    owner=self._hello.producer if self._hello else b"",
                    create=frame.create,
                    replay=frame.replay,
                )
            )
        except Refused as error:
            stream.ended(error.problem)

    def _start_managing(self, login: Login, frame: wire.Manage) -> None:
        def answer(done: wire.Done) -> None:
            self._managing -= 1
            self.send(done)

        if self._managing >= _MANAGING_MAX:
            things = "management requests under way on a connection"
            self.send(wire.Done(frame.request, problems.too_many(things, _MANAGING_MAX)))
        else:
            self._managing += 1
            self._manage(login, frame, answer)

    def _cancel(
        self,
        number: int,
        done: Callable[[Problem | None], None] | None,
        seen: list[tuple[int, int]] | None,
    ) -> None:
        stream = self.streams.pop(number, None)
        if isinstance(stream, Binding):
            self._gateway.queues.unbind(stream, done, seen=seen, is_final=done is not None)
            return
        if stream is not None:
            self._gateway.unsubscribe(stream)
        if done is not None:
            done(None)
