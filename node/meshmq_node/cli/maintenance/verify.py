"""`meshmq verify`, which checks the files of a stopped node."""

from dataclasses import asdict
from pathlib import Path

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.maintenance import offline
from meshmq_node.cluster.recovery.verify import Report, verify_folder
from meshmq_node.tools import output
from meshmq_node.tools.progress import Progress


@click.command(epilog=output.examples("meshmq verify --data /var/lib/meshmq"))
@offline.data_option
@output.json_option
def verify(data: Path, as_json: bool) -> None:
    """Check every file of a stopped node, and change none. It fails if any is damaged."""
    with offline.file_errors_as_problems(""), offline.stopped_node(data) as disk:
        report = verify_folder(disk, Progress())
    if as_json:
        output.say_json({"ok": not report.problems, **asdict(report)})
    elif report.problems:
        for problem in report.problems:
            output.say(problem)
    else:
        _print_undamaged(report)
    if report.failed_entry is not None:
        message = f"Entry {report.failed_entry} cannot be applied. Nothing was changed."
        raise MeshMQError(Problem("entry-failed", message, "The files themselves are sound."))
    if report.problems:
        remedy = (
            "In a site with other nodes, start this one and it repairs its segments and its "
            "snapshot. Otherwise use `meshmq restore`."
        )
        message = f"Found {output.counted(len(report.problems), 'problem')}. Nothing was changed."
        raise MeshMQError(Problem("damaged", message, remedy))


def _print_undamaged(report: Report) -> None:
    output.say(f"Node {report.node or '(not yet named)'} of site {report.site} is sound.")
    output.say(
        f"{output.counted(report.segments, 'segment')}, up to entry {report.last_index:,} of term "
        f"{report.last_term}; {output.counted(report.messages, 'message')} in "
        f"{output.counted(report.queues, 'queue')}."
    )
    if report.unsynced_bytes:
        output.say(
            f"{output.counted(report.unsynced_bytes, 'byte')} were never synced, and so never "
            "accepted. The next start cuts them off."
        )
