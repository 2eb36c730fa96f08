"""Helpers for the commands that work on a data folder or a backup while no node is running."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.records import Damaged, StorageError
from meshmq_node.base.context import Halt
from meshmq_node.base.settings import Settings
from meshmq_node.cli.common.platforms import require_posix
from meshmq_node.cluster import data_folder, identity

data_option = click.option(
    "--data",
    envvar="MESHMQ_DATA",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    default=Settings().data,
    show_default=True,
    show_envvar=True,
    help="The node's data folder.",
)
skip_entry_option = click.option(
    "--skip-entry",
    "skip_entries",
    type=click.IntRange(min=1),
    metavar="INDEX",
    multiple=True,
    help="Skip the command of this log entry that cannot be applied.",
)


@contextlib.contextmanager
def file_errors_as_problems(remedy_for_damage: str) -> Iterator[None]:
    """Turn errors of storage and of the file system into the errors that commands print."""
    try:
        yield
    except Damaged as damage:
        raise MeshMQError(Problem("damaged", str(damage), remedy_for_damage)) from None
    except (Halt, StorageError) as error:
        raise MeshMQError(Problem("unusable-data", str(error))) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        remedy = "Check the path, its permissions and the free space."
        raise MeshMQError(Problem("unusable-file", message, remedy)) from None


@contextlib.contextmanager
def stopped_node(data: Path) -> Iterator[FileDisk]:
    """Lock the folder of a node that is not running. Raises Halt."""
    require_posix("Working on a node's files")
    if not data.is_dir() or not identity.is_used(FileDisk(data)):
        raise Halt(f"There is no node's data in {data.absolute()}. Name its folder with --data.")
    with data_folder.hold(data) as disk:
        yield disk
