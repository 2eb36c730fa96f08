"""The commands that `meshmq queue` and `meshmq endpoint` share."""

from dataclasses import dataclass

import click

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.cli.common import prompts
from meshmq_node.cli.exchanges import binding_text
from meshmq_node.cli.queues import queue_tables
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, WouldLose, path_of


@dataclass(frozen=True, slots=True)
class Collection:
    """Queues or topic endpoints. Each command group passes its own as click's context object."""

    command: str
    noun: str
    collection: str

    def path(self, name: str) -> str:
        topics.check_queue_name(name)
        return path_of(self.collection, name)

    def label(self, name: str) -> str:
        return f"{self.noun} {quoted(name)}"

    def title(self, name: str) -> str:
        return f"{self.noun.capitalize()} {quoted(name)}"


QUEUE = Collection("queue", "queue", "queues")
ENDPOINT = Collection("endpoint", "topic endpoint", "topic-endpoints")


def create(kind: Collection, name: str, settings: Document, api: Api, as_json: bool) -> None:
    path = kind.path(name)
    if (existing := api.find(path, "queue-not-found")) is None:
        try:
            document = api.request("PUT", path, settings)
        except MeshMQError as error:
            if error.code != "precondition-failed":
                raise
            existing = api.get(path)  # Several scripts may declare one queue at once.
        else:
            output.say_change(document, f"Created {kind.label(name)}.", as_json)
            return
    different = [
        key
        for key, value in settings.items()
        if (set(value) - set(existing[key]) if key == "subscriptions" else value != existing[key])
    ]
    if different:
        message = f"{kind.title(name)} exists with other {' and '.join(different)}."
        more = " or `meshmq queue subscribe`" if kind is QUEUE else ""
        remedy = f"Change it with `meshmq {kind.command} update`{more}."
        raise MeshMQError(Problem("queue-exists", f"{message} Nothing was changed.", remedy))
    output.say_change(existing, f"{kind.title(name)} exists already, and is unchanged.", as_json)


def update(
    kind: Collection, name: str, settings: Document, api: Api, yes: bool, as_json: bool
) -> None:
    if not settings:
        raise click.UsageError("Give a setting to change, such as --max-bytes.")
    may_drop = not yes and settings.keys() & {"overflow", "max_messages", "max_bytes"}
    try:
        document = api.request("PATCH", kind.path(name) + "?discard=0" * bool(may_drop), settings)
    except WouldLose as refusal:
        depth = api.get(kind.path(name))["depth"]
        consequence = (
            f"would drop the oldest {refusal.count:,} of its {output.counted(depth, 'message')}"
        )
        prompts.confirm(f"{kind.title(name)} {consequence}", "Go ahead?")
        document = prompts.send_destructive(api, "PATCH", kind.path(name), refusal.count, settings)
    output.say_change(document, f"Updated {kind.label(name)}.", as_json)


@click.command("list", epilog=output.examples("meshmq queue list", "meshmq endpoint list --json"))
@target.http_url_option
@output.json_option
@click.pass_obj
def list_all(kind: Collection, url: str, as_json: bool) -> None:
    """List the queues or topic endpoints, with their depths."""
    document = Api(url).get(f"/api/v1/{kind.collection}")
    if as_json:
        output.say_json(document)
    else:
        queue_tables.print_list(document[kind.collection.replace("-", "_")])


@click.command(epilog=output.examples("meshmq queue show orders", "meshmq endpoint show audit"))
@click.argument("name")
@target.http_url_option
@output.json_option
@click.pass_obj
def show(kind: Collection, name: str, url: str, as_json: bool) -> None:
    """Show the depth, rates, consumers, replay, settings and bindings."""
    api = Api(url)
    document = api.get(kind.path(name))
    if as_json:
        output.say_json(document)
    else:
        bindings = binding_text.fetch(api, queue=name) if document["kind"] == "queue" else []
        queue_tables.print_queue(document, bindings)


@click.command(
    epilog=output.examples("meshmq queue pause orders", "meshmq endpoint pause audit --publishing")
)
@click.argument("name")
@click.option("--delivery", is_flag=True, help="Hand consumers nothing more. This is the default.")
@click.option("--publishing", is_flag=True, help="Refuse publishers.")
@target.http_url_option
@output.json_option
@click.pass_obj
def pause(kind: Collection, /, name: str, url: str, as_json: bool, **ends: bool) -> None:
    """Pause delivery, publishing or both."""
    changes = {f"{end}_paused": True for end, is_chosen in ends.items() if is_chosen}
    _change_pauses(kind, name, changes or {"delivery_paused": True}, Api(url), as_json)


@click.command(
    epilog=output.examples("meshmq queue resume orders", "meshmq endpoint resume audit --delivery")
)
@click.argument("name")
@click.option("--delivery", is_flag=True, help="Resume only delivery.")
@click.option("--publishing", is_flag=True, help="Resume only publishing.")
@target.http_url_option
@output.json_option
@click.pass_obj
def resume(kind: Collection, /, name: str, url: str, as_json: bool, **ends: bool) -> None:
    """Resume delivery and publishing, or one of them."""
    chosen = [end for end, is_chosen in ends.items() if is_chosen] or list(ends)
    _change_pauses(kind, name, {f"{end}_paused": False for end in chosen}, Api(url), as_json)


def _change_pauses(kind: Collection, name: str, changes: Document, api: Api, as_json: bool) -> None:
    document = api.request("PATCH", kind.path(name), changes)
    paused = " and ".join(queue_tables.paused_ends(document)) or "nothing"
    output.say_change(document, f"{kind.title(name)} has {paused} paused.", as_json)


@click.command(
    epilog=output.examples("meshmq queue purge orders", "meshmq endpoint purge audit --yes")
)
@click.argument("name")
@prompts.yes_option
@target.http_url_option
@output.json_option
@click.pass_obj
def purge(kind: Collection, name: str, yes: bool, url: str, as_json: bool) -> None:
    """Delete all the messages of a queue or topic endpoint, after asking."""
    api, path = Api(url), kind.path(name)
    agreed = None if yes else _agreed_depth(kind, name, api, "Empty it for good?")
    document = prompts.send_destructive(api, "DELETE", f"{path}/messages", agreed)
    messages = output.counted(document["deleted_messages"], "message")
    output.say_change(document, f"Deleted {messages} from {kind.label(name)}.", as_json)


@click.command(
    epilog=output.examples("meshmq queue delete orders", "meshmq endpoint delete audit --yes")
)
@click.argument("name")
@prompts.yes_option
@target.http_url_option
@output.json_option
@click.pass_obj
def delete(kind: Collection, name: str, yes: bool, url: str, as_json: bool) -> None:
    """Delete a queue or topic endpoint and its messages, after asking."""
    api, path = Api(url), kind.path(name)
    others = prompts.dependents_of(api, path)
    agreed = None if yes else _agreed_depth(kind, name, api, "Delete it for good?", others)
    document = prompts.send_destructive(api, "DELETE", path, agreed)
    if yes and others:
        output.note(others.rstrip())
    messages = output.counted(document["deleted_messages"], "message")
    output.say_change(document, f"Deleted {kind.label(name)} and {messages}.", as_json)


COMMANDS = list_all, show, pause, resume, purge, delete


def _agreed_depth(kind: Collection, name: str, api: Api, question: str, others: str = "") -> int:
    depth: int = api.get(kind.path(name))["depth"]
    prompts.confirm(
        f"{others}{kind.title(name)} holds {output.counted(depth, 'message')}", question
    )
    return depth
