"""Reads that fail, as they do at a bad sector, in each kind of file."""

import errno
import os

import pytest

from meshmq_consensus import hard_state, snapshot
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.records import Damaged
from tests.support.storage import lived_in, reopen, segments_of


def fail_reads(disk, bad_name, start, size=1, number=errno.EIO):
    """For a simulated disk. Returns a list that grows with each read that fails."""
    failed = []

    def read(name, offset, count):
        if name == bad_name and offset < start + size and start < offset + count:
            failed.append(offset)
            raise OSError(number, os.strerror(number))
        return type(disk).read(disk, name, offset, count)

    disk.read = read
    return failed


@pytest.mark.parametrize("code", ["EIO", "EBADMSG", "EUCLEAN"])
def test_an_unreadable_byte_anywhere_is_damage_at_its_record(code):
    if not hasattr(errno, code):
        pytest.skip(f"this system has no {code}")
    disk = lived_in()[1].disk
    for name in [*segments_of(disk), snapshot.NAME]:
        for offset in range(disk.size(name)):
            failed = fail_reads(disk, name, offset, number=getattr(errno, code))
            damage = reopen(disk).damage
            assert damage.path == f"A/{name}" and offset - 100 < damage.offset <= offset
            assert len(failed) <= 3  # Each may take a real disk seconds.


def test_a_read_that_is_not_permitted_is_no_damage():
    disk = lived_in()[1].disk
    fail_reads(disk, snapshot.NAME, 0, number=errno.EACCES)
    with pytest.raises(PermissionError):
        reopen(disk)


def test_a_bad_sector_past_the_synced_offset_is_cut_off_with_the_torn_tail():
    disk = lived_in()[1].disk
    name = segments_of(disk)[-1]
    size = disk.size(name)
    disk.files[name].data += b"half a record"
    fail_reads(disk, name, size)
    assert (reopen(disk).damage, disk.size(name)) == (None, size)


@pytest.mark.parametrize("offset", [0, 512, 4096, 4608])
def test_one_unreadable_copy_of_the_hard_state_loses_nothing(offset):
    disk = lived_in()[1].disk
    expected = hard_state.read(disk)
    failed = fail_reads(disk, hard_state.NAME, offset)
    assert (hard_state.read(disk), failed) == (expected, [offset])


@pytest.mark.parametrize("offset", [0, 4096])
def test_an_unreadable_page_of_the_hard_state_is_not_taken_for_a_torn_write(offset):
    disk = lived_in()[1].disk
    fail_reads(disk, hard_state.NAME, offset, 4096)
    with pytest.raises(Damaged, match=f"mark is damaged at offset {offset}: it cannot be read"):
        reopen(disk)


def test_a_read_that_failed_twice_keeps_failing_until_the_file_is_replaced(tmp_path, monkeypatch):
    def pread(*_):
        raise OSError(errno.EIO, "bad sector")

    disk = FileDisk(tmp_path)
    disk.create("file", [b"old bytes"])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "pread", pread)
        disk.read("file", 4, 2)
    with pytest.raises(OSError, match="Input/output error"):
        disk.read("file", 0, 9)
    assert disk.read("file", 0, 3) == b"old"
    disk.create("draft", [b"new bytes"])
    disk.rename("draft", "file")
    assert disk.read("file", 0, 9) == b"new bytes"


def test_a_read_that_stops_short_at_a_bad_sector_gives_the_error(tmp_path, monkeypatch):
    def pread(descriptor, count, offset):
        if offset >= 4:
            raise OSError(errno.EIO, "bad sector")
        return b"some"[offset:]

    disk = FileDisk(tmp_path)
    disk.create("file", [b"some bytes"])
    monkeypatch.setattr(os, "pread", pread)
    with pytest.raises(OSError, match="bad sector"):
        disk.read("file", 0, 10)
