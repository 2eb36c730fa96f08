"""Bugs that only a world with operators can show. Each takes a pytest MonkeyPatch.

Each also bends the world towards the story that shows its bug, so that a few seeds are enough,
and returns how the violation must begin.
"""

from meshmq_mesh.ingress import Ingress
from meshmq_node.federation.exports import Exporter
from meshmq_node.statemachine.apply import import_commands, late_commands, outbox_commands
from meshmq_node.statemachine.state import State
from tests.simulator.faults import Faults
from tests.simulator.operations import scenarios


def _tell_only(patch, story, partition_s=5, remade="nothing"):
    """Other faults would only get in the story's way."""
    patch.setattr(Faults, "inject", lambda faults: None)
    patch.setattr(scenarios, "EPISODES", {story: 1})
    patch.setattr(scenarios, "EPISODE_COUNTS", [1])
    patch.setattr(scenarios, "LAST_RESTORE_CHANCE", 0)
    patch.setattr(scenarios, "PARTITIONS_S", [partition_s])
    patch.setattr(scenarios, "REMADE", [remade])


def _never(*arguments):
    return False


def ignoring_a_deadline(patch):
    _tell_only(patch, "late_commands", partition_s=12.5)
    patch.setattr(late_commands, "is_past_deadline", _never)
    return "deadline:"


def destroying_an_object_that_was_made_again(patch):
    _tell_only(patch, "late_commands", remade="queue")
    patch.setattr(late_commands, "names_replaced_object", _never)
    return "late command:"


def letting_a_late_batch_into_a_namesake(patch):
    _tell_only(patch, "late_commands", remade="tenant")
    patch.setattr(late_commands, "is_for_earlier_tenant", _never)
    return "namesake:", "late command:"


def replacing_a_newer_value(patch):
    _tell_only(patch, "late_commands")
    patch.setattr(late_commands, "would_replace_newer_value", _never)
    return "late value:"


def taking_a_deposed_leaders_interest(patch):
    _tell_only(patch, "late_interest")
    patch.setattr(late_commands, "is_of_other_term", _never)
    return "interest:"


def auditing_only_while_the_caller_waits(patch):
    """As in a broker that writes the entry as it answers. A held-up change then has none."""
    _tell_only(patch, "late_commands")
    audit = late_commands.audit

    def audit_if_prompt(state, guard):
        if state.asked is None or state.now_ms - state.asked[1] <= late_commands.LATE_MS:
            audit(state, guard)

    patch.setattr(late_commands, "audit", audit_if_prompt)
    return "audit:"


def repeating_epochs_after_a_second_restore(patch):
    """Epochs leap, but by a rule that gives the same result each time."""
    _tell_only(patch, "restore_twice")
    outrun = State.advance_epochs
    patch.setattr(State, "advance_epochs", lambda state, wall_ms: outrun(state, 0))
    return "epochs:"


def giving_a_namesake_the_old_backlog(patch):
    _tell_only(patch, "remade_tenant")
    patch.setattr(import_commands, "is_for_deleted_tenant", _never)
    return "namesake:"


def counting_missed_only_when_a_message_comes(patch):
    _tell_only(patch, "remade_tenant")
    patch.setattr(scenarios, "LAST_RESTORE_CHANCE", 1)
    patch.setattr(Exporter, "take_gap_report", lambda *arguments: None)
    return "no progress within 40 s: missed:"


def destroying_what_an_outbox_may_not_send(patch):
    _tell_only(patch, "emptied_outbox")
    patch.setattr(outbox_commands, "_worth_keeping", lambda *arguments, **options: ())
    return "loss:"


def linking_a_restored_site_at_once(patch):
    _tell_only(patch, "restore_twice")
    opened = Ingress.open
    patch.setattr(
        Ingress, "open", lambda ingress, incarnation, _: opened(ingress, incarnation, False)
    )
    return "isolation:"


PLANTS = [
    destroying_what_an_outbox_may_not_send,
    linking_a_restored_site_at_once,
    ignoring_a_deadline,
    destroying_an_object_that_was_made_again,
    letting_a_late_batch_into_a_namesake,
    replacing_a_newer_value,
    taking_a_deposed_leaders_interest,
    auditing_only_while_the_caller_waits,
    repeating_epochs_after_a_second_restore,
    giving_a_namesake_the_old_backlog,
    counting_missed_only_when_a_message_comes,
]
