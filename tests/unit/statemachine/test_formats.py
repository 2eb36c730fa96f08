"""What each site version stores is fixed, and no node is sent or drops a field that it lacks."""

import json
import re

import msgspec
import pytest
from msgspec import inspect

from meshmq import wire
from meshmq.envelope import Stamp
from meshmq.errors import Problem
from meshmq_mesh.versions import NEWEST, OLDEST
from meshmq_node.statemachine import commands, formats, settings
from meshmq_node.statemachine.apply.skipped_entries import EntryFailed
from meshmq_node.statemachine.commands import Batch
from meshmq_node.statemachine.entries import make_entry, open_entry
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.rules.parts import Receiver
from meshmq_node.statemachine.snapshot.state_snapshot import StateSnapshot
from tests.support.paths import ROOT
from tests.support.state_machine import TENANT, Site, bind, put
from tests.support.stored_types import RENAMED, describe

STORED = {
    each.cls.__name__: each
    for shape in inspect.multi_type_info([Batch, StateSnapshot])
    for each in formats.structures_in(shape)
    if each.cls is not commands.Unreadable
}
# The native protocol promises that readers ignore further fields of these.
SHARED_WITH_CLIENTS = Problem, Stamp, wire.QueueDeclaration, wire.DeadLetter, wire.Outcome


class TenantSettings(settings.TenantSettings, frozen=True):
    """As a later release might have it."""

    colour: str = "red"


def test_the_newest_version_lists_exactly_the_fields_that_the_code_has():
    assert list(formats.ADDED_FIELDS) == list(range(OLDEST, NEWEST + 1))
    listed = {name for added in formats.ADDED_FIELDS.values() for name in added}
    assert {name: formats.fields_at(name, NEWEST) for name in listed} == {
        name: [field.name for field in shape.fields] for name, shape in STORED.items()
    }


def test_a_released_field_keeps_its_place_its_type_and_its_default():
    text = (ROOT / "tests" / "data" / "format-1.json").read_text()
    released = json.loads(re.sub(r"\w+", lambda word: RENAMED.get(word[0], word[0]), text))
    later = "|".join(describe().keys() - released.keys())
    for name, fields in released.items():
        today = list(describe()[name].items())[: len(fields)]
        assert len(formats.fields_at(name, 1)) == len(fields) - 1
        for (key, old), (new_key, new) in zip(fields.items(), today, strict=True):
            new = re.sub(rf", (?:{later})\b", "", new)  # A union may gain later structures.
            if name.endswith("Snapshot") and " = " not in new:
                # A snapshot has every field, so none needs a default, and these are never null.
                old = old.partition(" = ")[0]
                if name == "TenantSnapshot" and key != "replay_log":
                    old = re.sub(r"^Union\[(.*), None\]$", r"\1", old)
            if (name, key) == ("Receiver", "dead_letter_statuses"):
                # The default is only the API's. A stored receiver has the field: see the next test.
                old, new = old.partition(" = ")[0], new.partition(" = ")[0]
            assert (name, new_key, new) == (name, key, old)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("receiver", [Receiver(), Receiver(dead_letter_statuses=())])
def test_a_receiver_is_stored_with_its_statuses_even_at_their_default(version, receiver):
    stored = msgspec.msgpack.decode(formats.encode(receiver, version))
    assert stored["dead_letter_statuses"] == list(receiver.dead_letter_statuses)


def test_no_stored_structure_can_drop_a_field_in_silence():
    lenient = {each.cls for each in STORED.values() if not each.forbid_unknown_fields}
    assert lenient == set(SHARED_WITH_CLIENTS)
    # No version may store more of these than the first, so no reader ever meets a further field.
    for cls in SHARED_WITH_CLIENTS:
        assert formats.fields_at(cls.__name__, NEWEST) == formats.fields_at(cls.__name__, 1)


def test_a_command_with_a_further_field_stops_the_node_and_is_named():
    site = Site()
    longer = [*msgspec.to_builtins(commands.Purge(TENANT, "q")), "only if empty"]
    entry = make_entry(1, msgspec.msgpack.encode(["node", 1, 0, [put("q"), longer]]))
    with pytest.raises(EntryFailed, match=r"entry 7 cannot be applied.*at most length") as caught:
        site.machine.apply(7, *open_entry(entry))
    assert caught.value.slot == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_setting_that_the_version_lacks_is_left_out_at_its_default_and_else_refused(version):
    class PutTenant(commands.PutTenant, tag=9):
        settings: TenantSettings

    given = msgspec.json.decode('{"max_bytes": 5, "colour": "red"}', type=TenantSettings)
    packed = formats.encode(PutTenant("t", given, ["max_bytes", "colour"]), version)
    assert msgspec.msgpack.decode(packed, type=commands.Command) == commands.PutTenant(
        "t", settings.TenantSettings(max_bytes=5), ["max_bytes"]
    )
    with pytest.raises(formats.NotStorable, match="colour"):
        formats.encode(PutTenant("t", TenantSettings(colour="blue")), version)


def test_version_1_gets_neither_a_later_command_nor_a_later_field():
    claimed = msgspec.structs.replace(bind(1), claim=LeaseClaim(1, 2, 3))
    for command in (claimed, commands.Guard(), commands.Apply([commands.RaiseVersion(2)], 0)):
        assert msgspec.msgpack.decode(formats.encode(command, 2), type=commands.Command) == command
        with pytest.raises(formats.NotStorable):
            formats.encode(command, 1)
    assert len(msgspec.msgpack.decode(formats.encode(bind(1), 1))) == 1 + 11
