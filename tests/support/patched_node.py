"""Runs the command line as another build would. The first argument names what differs."""

import sys


def poisoned():
    """Applying a message on the topic `poison`, making a queue so named, or an expiry raises."""
    from node.broker import definitions, flow, publishing, tending

    store, tend = publishing._store, tending.tend

    def failing_store(state, command, *rest):
        outcomes = store(state, command, *rest)  # So that the state is left half changed.
        if outcomes and any(b"poison" in each for each in command.envelopes):
            raise KeyError("a planted fault")
        return outcomes

    def failing_tend(state):
        if state.find_queue("default", "poison"):
            definitions.delete(state, None)
        tend(state)

    flow.expire = None
    publishing._store, tending.tend = failing_store, failing_tend


def with_one_more_tenant_setting():
    from node.broker import settings

    class TenantSettings(settings.TenantSettings, frozen=True):
        colour: str = "red"

    settings.TenantSettings = TenantSettings


def only_version_1():
    from mesh import versions

    versions.NEWEST = 1


def with_version_3():
    """It has one more tenant setting, and lists it as a later release would."""
    from mesh import versions

    versions.NEWEST = 3
    with_one_more_tenant_setting()
    from consensus import records
    from node.broker import formats

    records.FORMAT_VERSION = 3
    formats.ADDED_FIELDS[3] = {"TenantSettings": "colour"}


def command(patch):
    """For a LocalNode's `command`, or as the `program` of a command line."""
    return [sys.executable, "-P", __file__, patch.__name__]


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    from node.cli import main

    main()
