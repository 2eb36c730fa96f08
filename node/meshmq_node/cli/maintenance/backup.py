"""`meshmq backup` and `meshmq restore`, which copy a site to a file and back."""

import os
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from http.client import HTTPException, HTTPResponse
from pathlib import Path

import click
import msgspec

from meshmq.errors import MeshMQError, Problem
from meshmq_consensus.disk import TEMPORARY_SUFFIX, FileDisk
from meshmq_node.cli.common.platforms import require_posix
from meshmq_node.cli.maintenance import offline
from meshmq_node.cluster import data_folder
from meshmq_node.cluster.recovery import backup_file
from meshmq_node.cluster.recovery.restore import restore_folder
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api
from meshmq_node.tools.progress import Progress

_READ_BYTES = 2**20

file_argument = click.argument("file", type=click.Path(path_type=Path, dir_okay=False))


@click.command(epilog=output.examples("meshmq backup eu.backup --url http://eu1:8080"))
@file_argument
@target.http_url_option
@output.json_option
def backup(file: Path, url: str, as_json: bool) -> None:
    """Copy a running site into FILE: every tenant, queue, message and outbox, as of one moment.

    The copy holds all that was accepted before the command began. It is checked before it
    replaces an older FILE.
    """
    file, progress = file.absolute(), Progress()
    disk, temporary = FileDisk(file.parent), f"{file.name}.{os.getpid()}{TEMPORARY_SUFFIX}"
    with offline.file_errors_as_problems("No backup was made. Run the command again."):
        try:
            with Api(url).open("GET", "/api/v1/backup") as response:
                disk.create(temporary, _chunks(response, progress))
            copy = backup_file.read(disk, temporary)
            for done, _ in enumerate(copy.entries):
                progress("Checking", done, copy.header.entries)
            disk.rename(temporary, file.name)
            disk.sync_names()
        finally:
            (file.parent / temporary).unlink(missing_ok=True)
    size = file.stat().st_size
    if as_json:
        output.say_json({"file": str(file), "bytes": size, **msgspec.structs.asdict(copy.header)})
    else:
        output.say(f"Copied {_describe(copy.header)} to {file} ({size:,} bytes).")


def _chunks(response: HTTPResponse, progress: Progress) -> Iterator[bytes]:
    size = 0
    try:
        while piece := response.read(_READ_BYTES):
            size += len(piece)
            progress("Copying", size, 0)
            yield piece
    except (OSError, HTTPException):
        message = f"The node stopped sending after {size:,} bytes. No backup was made."
        raise MeshMQError(Problem("connection-failed", message, "Run it again.")) from None


@click.command(
    epilog=output.examples("meshmq restore eu.backup --data eu1", "meshmq serve --data eu1")
)
@file_argument
@offline.data_option
@output.json_option
def restore(file: Path, data: Path, as_json: bool) -> None:
    """Make an empty folder into a site of one node, from a backup.

    It is a new incarnation, which the old site's nodes cannot join. Serve it, then grow it by
    starting empty nodes with --peer pointing at it. It links to no site and posts to no receiver
    until `meshmq site resume`.
    """
    require_posix("Restoring makes a node's files, so it")
    file, incarnation = file.absolute(), os.urandom(8).hex()
    with offline.file_errors_as_problems(
        "Nothing was restored. Check that it is a backup, or use another."
    ):
        copy = backup_file.read(FileDisk(file.parent), file.name)
        with data_folder.hold(data) as disk:
            now_ms = int(datetime.now(UTC).timestamp() * 1000)
            restore_folder(copy, disk, os.urandom(8).hex(), incarnation, now_ms, Progress())
    if as_json:
        facts = msgspec.structs.asdict(copy.header)
        output.say_json(
            facts | {"data": str(data.absolute()), "incarnation": incarnation, "isolated": True}
        )
        return
    output.say(f"Restored {_describe(copy.header)}.")
    output.say("What was accepted since is not in it, and what was consumed since will come again.")
    output.say(f"Start it with: meshmq serve --data {shlex.quote(str(data))}")
    output.say("It links to no site and posts to no receiver until you run: meshmq site resume")


def _describe(header: backup_file.Header) -> str:
    time = datetime.fromtimestamp(header.time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    messages = output.counted(header.messages, "message")
    queues = output.counted(header.queues, "queue")
    return f"site {header.site} as of {time}, with {messages} in {queues}"
