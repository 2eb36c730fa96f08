"""Compiles the hot modules with mypyc when a wheel is built. pyproject.toml has all the rest.

If that fails, as it does with no C compiler, the wheel holds the same modules as plain Python.
MESHMQ_COMPILE=1 makes a failure an error, and MESHMQ_COMPILE=0 does not try. An editable
installation is never compiled, so that a change to the source takes effect.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

# None may define a msgspec Struct, since mypyc drops the annotations that those are made from.
# None may need a generator expression to be lazy, since mypyc makes most of them lists.
# None may take a user's arguments either: compiled code answers a wrong type with a bare TypeError.
HOT_MODULES = [
    "consensus/meshmq_consensus/disk_space.py",
    "consensus/meshmq_consensus/elections.py",
    "consensus/meshmq_consensus/follower.py",
    "consensus/meshmq_consensus/leader.py",
    "consensus/meshmq_consensus/log.py",
    "consensus/meshmq_consensus/replica.py",
    "mesh/meshmq_mesh/channel.py",
    "mesh/meshmq_mesh/connection_manager.py",
    "mesh/meshmq_mesh/fan_out_set.py",
    "mesh/meshmq_mesh/ingress.py",
    "mesh/meshmq_mesh/interest.py",
    "mesh/meshmq_mesh/link_state.py",
    "mesh/meshmq_mesh/router.py",
    "mesh/meshmq_mesh/tls_state.py",
    "mesh/meshmq_mesh/topic_list.py",
    "meshmq/automaton.py",
    "meshmq/client/incoming.py",
    "meshmq/client/outgoing.py",
    "meshmq/client/producer.py",
    "meshmq/envelope_bytes.py",
    "meshmq/framing.py",
    "meshmq/matching.py",
    "node/meshmq_node/base/exchange_topics.py",
    "node/meshmq_node/base/fair_queue.py",
    "node/meshmq_node/base/mapping.py",
    "node/meshmq_node/base/memory.py",
    "node/meshmq_node/cluster/admission.py",
    "node/meshmq_node/cluster/batching.py",
    "node/meshmq_node/cluster/costs.py",
    "node/meshmq_node/cluster/log_clock.py",
    "node/meshmq_node/cluster/log_view.py",
    "node/meshmq_node/cluster/membership.py",
    "node/meshmq_node/cluster/message_reader.py",
    "node/meshmq_node/cluster/node_status.py",
    "node/meshmq_node/cluster/pacing.py",
    "node/meshmq_node/cluster/propagation_barrier.py",
    "node/meshmq_node/core/leader_tasks.py",
    "node/meshmq_node/core/node.py",
    "node/meshmq_node/core/peer_frames.py",
    "node/meshmq_node/core/snapshots.py",
    "node/meshmq_node/delivery/binding.py",
    "node/meshmq_node/delivery/consumers.py",
    "node/meshmq_node/delivery/examiner.py",
    "node/meshmq_node/delivery/fan_out.py",
    "node/meshmq_node/delivery/link_credit.py",
    "node/meshmq_node/delivery/mqtt_sessions.py",
    "node/meshmq_node/delivery/reading.py",
    "node/meshmq_node/delivery/retained_delivery.py",
    "node/meshmq_node/delivery/scanning/message_json.py",
    "node/meshmq_node/delivery/subscribers.py",
    "node/meshmq_node/delivery/unsettled.py",
    "node/meshmq_node/gateway/gateway.py",
    "node/meshmq_node/gateway/publish_order.py",
    "node/meshmq_node/gateway/publishers.py",
    "node/meshmq_node/gateway/queues.py",
    "node/meshmq_node/gateway/security/access.py",
    "node/meshmq_node/gateway/security/read_rights.py",
    "node/meshmq_node/gateway/topic_statistics.py",
    "node/meshmq_node/protocols/amqp/channel.py",
    "node/meshmq_node/protocols/amqp/composites.py",
    "node/meshmq_node/protocols/amqp/connection.py",
    "node/meshmq_node/protocols/amqp/feeds.py",
    "node/meshmq_node/protocols/amqp/frames.py",
    "node/meshmq_node/protocols/amqp/handler.py",
    "node/meshmq_node/protocols/amqp/inbound.py",
    "node/meshmq_node/protocols/amqp/link.py",
    "node/meshmq_node/protocols/amqp/message_mapping.py",
    "node/meshmq_node/protocols/amqp/outbound.py",
    "node/meshmq_node/protocols/amqp/publisher.py",
    "node/meshmq_node/protocols/amqp/sections.py",
    "node/meshmq_node/protocols/amqp/session.py",
    "node/meshmq_node/protocols/amqp/settler.py",
    "node/meshmq_node/protocols/amqp/values.py",
    "node/meshmq_node/protocols/amqp091/channel.py",
    "node/meshmq_node/protocols/amqp091/connection.py",
    "node/meshmq_node/protocols/amqp091/consumers.py",
    "node/meshmq_node/protocols/amqp091/content.py",
    "node/meshmq_node/protocols/amqp091/deliveries.py",
    "node/meshmq_node/protocols/amqp091/dispatcher.py",
    "node/meshmq_node/protocols/amqp091/frames.py",
    "node/meshmq_node/protocols/amqp091/handler.py",
    "node/meshmq_node/protocols/amqp091/headers.py",
    "node/meshmq_node/protocols/amqp091/message_mapping.py",
    "node/meshmq_node/protocols/amqp091/octets.py",
    "node/meshmq_node/protocols/amqp091/properties.py",
    "node/meshmq_node/protocols/amqp091/publisher.py",
    "node/meshmq_node/protocols/amqp091/reply_addresses.py",
    "node/meshmq_node/protocols/amqp091/returns.py",
    "node/meshmq_node/protocols/amqp091/tables.py",
    "node/meshmq_node/protocols/mqtt/active_subscriptions.py",
    "node/meshmq_node/protocols/mqtt/client.py",
    "node/meshmq_node/protocols/mqtt/decoding.py",
    "node/meshmq_node/protocols/mqtt/delivery_options.py",
    "node/meshmq_node/protocols/mqtt/encoding.py",
    "node/meshmq_node/protocols/mqtt/feeds.py",
    "node/meshmq_node/protocols/mqtt/fields.py",
    "node/meshmq_node/protocols/mqtt/handler.py",
    "node/meshmq_node/protocols/mqtt/inbound.py",
    "node/meshmq_node/protocols/mqtt/message_mapping.py",
    "node/meshmq_node/protocols/mqtt/outbound.py",
    "node/meshmq_node/protocols/mqtt/packets.py",
    "node/meshmq_node/protocols/mqtt/subscriptions.py",
    "node/meshmq_node/protocols/mqtt/writer.py",
    "node/meshmq_node/protocols/native/deliveries.py",
    "node/meshmq_node/protocols/native/handler.py",
    "node/meshmq_node/rules/supervisor.py",
    "node/meshmq_node/server/event_loop.py",
    "node/meshmq_node/statemachine/access/patterns.py",
    "node/meshmq_node/statemachine/access/rights.py",
    "node/meshmq_node/statemachine/apply/consumer_commands.py",
    "node/meshmq_node/statemachine/apply/dispatch.py",
    "node/meshmq_node/statemachine/apply/import_commands.py",
    "node/meshmq_node/statemachine/apply/lifetimes.py",
    "node/meshmq_node/statemachine/apply/message_lifecycle.py",
    "node/meshmq_node/statemachine/apply/publish_commands.py",
    "node/meshmq_node/statemachine/apply/pull_tickets.py",
    "node/meshmq_node/statemachine/apply/unbinding.py",
    "node/meshmq_node/statemachine/exchanges/binding_index.py",
    "node/meshmq_node/statemachine/exchanges/candidates.py",
    "node/meshmq_node/statemachine/exchanges/patterns.py",
    "node/meshmq_node/statemachine/exchanges/routes.py",
    "node/meshmq_node/statemachine/exchanges/table.py",
    "node/meshmq_node/statemachine/history/message_history.py",
    "node/meshmq_node/statemachine/machine.py",
    "node/meshmq_node/statemachine/mqtt/apply_commands.py",
    "node/meshmq_node/statemachine/mqtt/filters.py",
    "node/meshmq_node/statemachine/mqtt/subscription_commands.py",
    "node/meshmq_node/statemachine/queues/arrivals.py",
    "node/meshmq_node/statemachine/queues/attribute_reading.py",
    "node/meshmq_node/statemachine/queues/backlog.py",
    "node/meshmq_node/statemachine/queues/checkout.py",
    "node/meshmq_node/statemachine/queues/queue.py",
    "node/meshmq_node/statemachine/queues/ranges.py",
    "node/meshmq_node/statemachine/queues/rates.py",
    "node/meshmq_node/statemachine/queues/ready_set.py",
    "node/meshmq_node/statemachine/queues/timers.py",
    "node/meshmq_node/statemachine/queues/timetable.py",
    "node/meshmq_node/statemachine/queues/waiting_limits.py",
    "node/meshmq_node/statemachine/route.py",
    "node/meshmq_node/statemachine/rules/seen_topics.py",
    "node/meshmq_node/statemachine/state.py",
    "node/meshmq_node/statemachine/tenant.py",
    "node/meshmq_node/statemachine/work.py",
    "node/meshmq_node/tools/bench/ledger.py",
    "node/meshmq_node/tools/bench/shapes.py",
    "node/meshmq_node/transport/connection.py",
    "node/meshmq_node/transport/frame_buffer.py",
    "node/meshmq_node/transport/http/message_headers.py",
    "node/meshmq_node/transport/output_buffer.py",
    "node/meshmq_node/transport/protocol_choice.py",
    "node/meshmq_node/transport/scheduler.py",
    "node/meshmq_node/transport/throttle.py",
    "node/meshmq_node/transport/websocket_connection.py",
]
WANTED = os.environ.get("MESHMQ_COMPILE", "")


class MaybeCompiled(Distribution):
    def has_ext_modules(self) -> bool:
        return WANTED != "0"


class ParallelBuild(build_ext):
    """Compiles an extension's files on all cores. setuptools would use one for each extension."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                made = pool.map(lambda source: compile_files([source], **options), sources)
                return [each for objects in made for each in objects]

        self.compiler.compile = compile_each  # type: ignore[method-assign, assignment]
        super().build_extensions()


class Compile(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return
        self.remove_compiled()  # An earlier build in this folder may have left some.
        try:
            self.check_compiler()
            self.compile()
        except (Exception, SystemExit) as error:  # mypyc exits when it cannot translate.
            if WANTED == "1":
                raise
            self.remove_compiled()
            print(f"MeshMQ was not compiled, and will be slower: {error}", file=sys.stderr)

    def check_compiler(self) -> None:
        """Before mypyc spends its time on C that nothing could compile."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <Python.h>\n")
            self.build([Extension("probe", [str(source)])], folder)

    def compile(self) -> None:
        from mypyc.build import mypycify

        # The build has few of the dependencies, and `make lint` is where the types are checked.
        options = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
        extensions = mypycify(
            [*options, f"--cache-dir={self.build_temp}/mypy", *HOT_MODULES],
            opt_level="2",
            debug_level="0",
            group_name="meshmq.hot",
            multi_file=True,
            target_dir=self.build_temp,
        )
        for extension in extensions:
            # mypyc puts the group's headers in its package's folder, and the modules' files above.
            extension.include_dirs.append(str(Path(self.build_temp, "meshmq")))
            if sys.platform != "win32":  # Calls between modules then need no table of symbols.
                extension.extra_compile_args += ["-fvisibility=hidden"]
        self.build(extensions, self.build_lib)

    def build(self, extensions: list[Extension], folder: str) -> None:
        command = ParallelBuild(Distribution({"ext_modules": extensions}))
        command.build_lib, command.build_temp = folder, self.build_temp
        command.ensure_finalized()
        command.run()

    def remove_compiled(self) -> None:
        for path in Path(self.build_lib).rglob("*.so"):
            path.unlink()


setup(distclass=MaybeCompiled, cmdclass={"build_ext": Compile})
