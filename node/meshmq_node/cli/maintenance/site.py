"""`meshmq site`, which removes a node, recovers a site from one node, or resumes a restored one."""

import os
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common import prompts
from meshmq_node.cli.maintenance import offline
from meshmq_node.cli.maintenance.retire import retire
from meshmq_node.cluster.recovery import quorum_loss
from meshmq_node.cluster.recovery.quorum_loss import SurvivingNode
from meshmq_node.statemachine.apply import skipped_entries
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, path_of
from meshmq_node.tools.progress import Progress


@click.group(
    epilog=output.examples("meshmq site remove eu3", "meshmq site recover --data /var/lib/meshmq")
)
def site() -> None:
    """Shrink, revive, resume or retire a site. To grow it, start a new node with --peer."""


site.add_command(retire)


@site.command(epilog=output.examples("meshmq site remove eu3 --url http://eu1:8080"))
@click.argument("name")
@target.http_url_option
@output.json_option
def remove(name: str, url: str, as_json: bool) -> None:
    """Take a node out of the site, with no downtime. If it is running, it then stops."""
    answer = Api(url).request("DELETE", path_of("site/nodes", name))
    if as_json:
        output.say_json(answer)
        return
    output.say(f"Removed {name}. The site's nodes are now {', '.join(answer['nodes'])}.")
    if (count := len(answer["nodes"])) % 2 == 0:
        output.note(f"{count} nodes survive no more failures than {count - 1}. Add or remove one.")


@site.command(epilog=output.examples("meshmq site resume --url http://eu1:8080"))
@prompts.yes_option
@target.http_url_option
@output.json_option
def resume(yes: bool, url: str, as_json: bool) -> None:
    """Let a restored site link to other sites, and post to receivers.

    Run it only if the site that the backup came from is gone, and never on a copy for a test. Any
    node of that site that hears of this one is fenced, and stops. On a terminal, it asks first.
    """
    if not yes and os.isatty(0):
        prompts.confirm_warnings("If the site that the backup came from still runs, it will stop.")
    answer = Api(url).request("POST", "/api/v1/site/resume")
    news = "now links to other sites, and posts to receivers"
    news = news if answer["was_isolated"] else "was not isolated, so nothing was changed"
    output.say_change(answer, f"Site {answer['name']} {news}.", as_json)


@site.command(epilog=output.examples("meshmq site recover --data /var/lib/meshmq"))
@offline.data_option
@offline.skip_entry_option
@prompts.yes_option
@output.json_option
def recover(data: Path, skip_entries: tuple[int, ...], yes: bool, as_json: bool) -> None:
    """Revive a site whose majority is gone for good, from one stopped survivor's folder.

    It says what may be lost, and asks. The survivor then becomes a site of one node.
    """
    with (
        offline.file_errors_as_problems(
            "Nothing was changed. Use another survivor, or `meshmq restore`."
        ),
        offline.stopped_node(data) as disk,
    ):
        survivor = quorum_loss.examine(disk, Progress(), skip_entries)
        dropped = survivor.others
        if not dropped and survivor.me.fenced_by is None:
            message = f"Node {survivor.me.name} is its site's only node, so it needs no recovery."
            raise MeshMQError(
                Problem("nothing-to-recover", message, "Start it with `meshmq serve`.")
            )
        skips = skipped_entries.descriptions(survivor.state, skip_entries)
        for line in [*(f"It will {each}." for each in skips), *_warning(survivor)]:
            output.note(line)
        if not yes and not _agrees():
            message = "The site was not recovered, and nothing was changed."
            raise MeshMQError(Problem("not-confirmed", message, "To go ahead, pass --yes."))
        quorum_loss.revive(survivor, os.urandom(8).hex(), int(datetime.now(UTC).timestamp() * 1000))
    me = survivor.me
    if as_json:
        facts = {"site": me.site, "node": me.name, "incarnation": me.incarnation}
        output.say_json(facts | {"dropped": dropped, "messages": survivor.messages})
        return
    output.say(f"{me.name} is now the only node of site {me.site}.")
    output.say(f"Start it with: meshmq serve --data {shlex.quote(str(data))}")
    output.say("Then grow the site by starting empty nodes with --peer pointing at it.")


def _warning(survivor: SurvivingNode) -> list[str]:
    me, (term, index) = survivor.me, survivor.store.log.last
    time = datetime.fromtimestamp(survivor.state.now_ms / 1000, UTC)
    return [
        f"Node {me.name} of site {me.site} holds {output.counted(survivor.messages, 'message')}. "
        f"Its log ends at entry {index:,} of term {term}, written {time:%Y-%m-%d %H:%M:%S} UTC.",
        "Whatever the site accepted after that may be lost, and whatever was acknowledged after "
        "that will be delivered again.",
        "Of several survivors, recover the one with the highest term, and then the highest entry.",
        f"Generation {me.fenced_by.number}, which fenced this node, will be fenced in its turn."
        if me.fenced_by
        else f"{', '.join(survivor.others)} will be fenced when they reach this node or a linked "
        "site. `meshmq standby salvage` then recovers what only they have. Release 0.1.0 cannot "
        "be fenced, so never start them on that.",
    ]


def _agrees() -> bool:
    print("Recover the site from this node? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline(100) if sys.stdin else ""
    if not sys.stdin or not sys.stdin.isatty():
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")
