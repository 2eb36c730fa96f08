"""Runs the command line as another build would. The first argument names what differs."""

import sys


def poisoned():
    """Applying a message on the topic `poison`, making a queue so named, or an expiry raises."""
    from meshmq_node.statemachine.apply import (
        dispatch,
        message_lifecycle,
        publish_commands,
        queue_commands,
    )

    store, run = publish_commands._store, dispatch.run

    def failing_store(state, command, *rest):
        outcomes = store(state, command, *rest)  # So that the state is left half changed.
        if outcomes and any(b"poison" in each for each in command.envelopes):
            raise KeyError("a planted fault")
        return outcomes

    def failing_run(state):
        if state.find_queue("default", "poison"):
            queue_commands.delete(state, None)
        run(state)

    message_lifecycle.expire = None
    publish_commands._store, dispatch.run = failing_store, failing_run


def with_one_more_tenant_setting():
    from meshmq_node.statemachine import settings

    class TenantSettings(settings.TenantSettings, frozen=True):
        colour: str = "red"

    settings.TenantSettings = TenantSettings


def only_version_1():
    from meshmq_mesh import versions

    versions.NEWEST = 1


def with_version_3():
    """It has one more tenant setting, and lists it as a later release would."""
    from meshmq_mesh import versions

    versions.NEWEST = 3
    with_one_more_tenant_setting()
    from meshmq_consensus import records
    from meshmq_node.statemachine import formats

    records.FORMAT_VERSION = 3
    formats.ADDED_FIELDS[3] = {"TenantSettings": "colour"}


def command(patch):
    """For a LocalNode's `command`, or as the `program` of a command line."""
    return [sys.executable, "-P", __file__, patch.__name__]


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    from meshmq_node.cli import main

    main()
