"""Runs the command line with patched source. The first argument names the patch function."""

import ast
import importlib.util
import sys

NEW_QUEUE_SETTING = """
max_weight: Annotated[
    int | None,
    Setting("Highest weight", "Lower each weight to this.", _LIMITS, minimum=0, maximum=9),
] = 7
"""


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
    """Add a tenant setting, and list it in formats.py as a later release would."""
    from meshmq_mesh import versions

    versions.NEWEST = 3
    with_one_more_tenant_setting()
    from meshmq_consensus import records
    from meshmq_node.statemachine import formats

    records.FORMAT_VERSION = 3
    formats.ADDED_FIELDS[3] = {"TenantSettings": "colour"}


def with_one_more_queue_setting(version=3):
    """The node's source has one more declaration, and formats.py lists it for version 3."""
    from meshmq_mesh import versions

    versions.NEWEST = version
    spec = importlib.util.find_spec(name := "meshmq_node.statemachine.settings")
    tree = ast.parse(spec.loader.get_source(name))
    (struct,) = (each for each in tree.body if getattr(each, "name", "") == "QueueSettings")
    struct.body += ast.parse(NEW_QUEUE_SETTING).body
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, spec.origin, "exec"), vars(module))

    from meshmq_consensus import records
    from meshmq_node.statemachine import formats

    records.FORMAT_VERSION = version
    formats.ADDED_FIELDS[3] = {"QueueChanges": "max_weight", "QueueSettings": "max_weight"}


def with_a_queue_setting_that_the_site_cannot_store_yet():
    with_one_more_queue_setting(version=2)


def command(patch):
    """For a LocalNode's `command`, or as the `program` of a command line."""
    return [sys.executable, "-P", __file__, patch.__name__]


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    from meshmq_node.cli import main

    main()
