"""Creates a node's data folder, locks it against other processes, and clears it for a return."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.segment import serial_of
from meshmq_node.base.context import Halt
from meshmq_node.cluster import identity

LOCK_NAME = "lock"


@contextlib.contextmanager
def hold(folder: Path) -> Iterator[FileDisk]:
    """Create the folder if need be, and keep other processes out of it. Raises Halt."""
    import fcntl  # The command line loads this module on Windows too.

    folder = folder.absolute()
    try:
        _create(folder)
        os.listdir(folder)
        lock = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Halt(
            f"The data folder {folder} cannot be used: {error.strerror}. "
            "Correct its path or its permissions, or choose another with --data."
        ) from None
    with open(lock, "r+") as file, contextlib.closing(FileDisk(folder)) as disk:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise Halt(
                f"The data folder {folder} is in use by process {file.read(20).strip() or '?'}. "
                "Stop that node, or choose another folder with --data."
            ) from None
        with contextlib.suppress(OSError):  # The id is only a hint, and the disk may be full.
            os.pwrite(lock, f"{os.getpid():<10}\n".encode(), 0)
        yield disk


def record_removal(folder: Path) -> None:
    """Leave a file that tells a supervisor that the node was removed from its site.

    The exit status cannot tell it, because it is the same as for any other orderly stop.
    """
    with contextlib.suppress(OSError):
        (folder / "removed").touch()


def set_aside_if_salvaged(disk: FileDisk, new_id: str, *, is_standby: bool) -> None:
    """Let a fenced node start again as an empty one. Its files move to a subfolder, and stay there.

    The identity is replaced last, so after a crash the next start finishes the work.
    """
    if not identity.is_used(disk):
        return
    me = identity.read(disk)
    if me.fenced_by is None or not me.is_salvaged or (me.must_return_as_standby and not is_standby):
        return
    folder = Path(disk.path(""))
    aside = folder / "fenced" / me.id
    _create(aside)
    shutil.copy(folder / identity.NAME, aside)
    for name in disk.names():
        is_data = name in (hard_state.NAME, snapshot.NAME) or serial_of(name)
        if is_data and not (aside / name).exists():
            (folder / name).rename(aside / name)
    FileDisk(aside).sync_names()
    hard_state.create(disk, hard_state.HardState())
    identity.save(disk, me.successor(new_id))


def _create(folder: Path) -> None:
    """Create a folder and its parents, syncing each parent so that the new name is durable."""
    if not folder.exists():
        _create(folder.parent)
        folder.mkdir(exist_ok=True)
        FileDisk(folder.parent).sync_names()
