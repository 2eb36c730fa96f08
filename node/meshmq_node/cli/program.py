"""The `meshmq` program: runs a command, and turns a failure into one line and an exit status."""

import gc
import io
import os
import signal
import sys
from importlib import import_module

import click

from meshmq.errors import MeshMQError, Problem
from meshmq.version import __version__, form
from meshmq_node.tools import output

# The subjects of `meshmq --help` and of docs/commands.md, each with its commands. A command is
# named as "module:attribute" and imported only when it is needed, so that it starts without
# waiting for the other commands' imports.
COMMAND_GROUPS = {
    "Running a node": {
        "serve": "meshmq_node.cli.nodes.serve:serve",
        "status": "meshmq_node.cli.nodes.status:status",
    },
    "Messages": {
        "publish": "meshmq_node.cli.messaging.publish:publish",
        "subscribe": "meshmq_node.cli.messaging.subscribe:subscribe",
        "consume": "meshmq_node.cli.messaging.consume:consume",
        "request": "meshmq_node.cli.messaging.request:request",
        "trace": "meshmq_node.cli.messaging.trace:trace",
    },
    "Queues and replay": {
        "queue": "meshmq_node.cli.queues.queue:queue",
        "endpoint": "meshmq_node.cli.queues.endpoint:endpoint",
        "replay": "meshmq_node.cli.queues.replay:replay",
        "replay-log": "meshmq_node.cli.queues.replay_log:replay_log",
    },
    "Exchanges": {
        "exchange": "meshmq_node.cli.exchanges.exchange:exchange",
    },
    "Rules and webhooks": {
        "rule": "meshmq_node.cli.rules.rule:rule",
        "receiver": "meshmq_node.cli.rules.rule:receiver",
        "topic-template": "meshmq_node.cli.rules.rule:topic_template",
        "event": "meshmq_node.cli.rules.rule:event",
        "catalogue": "meshmq_node.cli.rules.rule:catalogue",
    },
    "Links between sites": {
        "mesh": "meshmq_node.cli.links.mesh:mesh",
        "link": "meshmq_node.cli.links.link:link",
    },
    "Users and security": {
        "tenant": "meshmq_node.cli.security.tenant:tenant",
        "user": "meshmq_node.cli.security.user:user",
        "profile": "meshmq_node.cli.security.user:profile",
        "client": "meshmq_node.cli.security.client:client",
        "audit": "meshmq_node.cli.security.audit:audit",
        "certs": "meshmq_node.cli.security.certs:certs",
    },
    "Maintenance": {
        "site": "meshmq_node.cli.maintenance.site:site",
        "standby": "meshmq_node.cli.maintenance.standby:standby",
        "export": "meshmq_node.cli.maintenance.definitions:export",
        "apply": "meshmq_node.cli.maintenance.definitions:apply",
        "backup": "meshmq_node.cli.maintenance.backup:backup",
        "restore": "meshmq_node.cli.maintenance.backup:restore",
        "verify": "meshmq_node.cli.maintenance.verify:verify",
    },
    "Trying and measuring": {
        "demo": "meshmq_node.cli.measuring.demo:demo",
        "drill": "meshmq_node.cli.measuring.drill:drill",
        "bench": "meshmq_node.cli.measuring.bench:bench",
    },
}
COMMANDS = {name: path for group in COMMAND_GROUPS.values() for name, path in group.items()}
_SUMMARY_CHARACTERS_MAX = 160  # More than a line, so that a summary wraps and is not cut short.
_BROKEN_PIPE_STATUS = 141  # As a shell reports SIGPIPE, which Windows does not have.


class _LazyGroup(click.Group):
    """The top-level command, which imports subcommands on demand and reports their errors."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by subject, with their summaries in one column across all subjects."""
        name_width = max(map(len, COMMANDS))
        for subject, names in COMMAND_GROUPS.items():
            rows = [
                (name.ljust(name_width), _load(name).get_short_help_str(_SUMMARY_CHARACTERS_MAX))
                for name in names
            ]
            with formatter.section(subject):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except MeshMQError as error:
            output.report(error.problem, as_json=output.wants_json(ctx))
            ctx.exit(1)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            output.report(_usage_problem(error), as_json=output.wants_json(ctx))
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            # Python flushes standard output as it exits, and would report the closed pipe again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_BROKEN_PIPE_STATUS)


def _load(name: str) -> click.Command:
    module, _, attribute = COMMANDS[name].partition(":")
    command: click.Command = getattr(import_module(module), attribute)
    return command


def _usage_problem(error: click.UsageError) -> Problem:
    command = error.ctx.command_path if error.ctx else "meshmq"
    message = error.format_message()
    stop = "" if message.endswith((".", "?", "?)")) else "."
    return Problem("invalid-usage", message + stop, f"See `{command} --help`.")


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=output.examples(
        "meshmq serve",
        "meshmq queue create orders --subscribe 'orders/>'",
        "meshmq publish orders/uk/1 hello",
        "meshmq consume orders --count 1",
    ),
)
@click.version_option(__version__, message=f"meshmq %(version)s ({form()})")
def program() -> None:
    """MeshMQ, an event mesh: replicated queues, consumer failover and forwarding between sites."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character.
    try:
        sys.exit(program.main(prog_name="meshmq", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        output.report(_usage_problem(error), as_json=False)
        sys.exit(2)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    finally:
        # This skips the garbage collection at exit, which takes a sixth of a short command's time.
        gc.freeze()
