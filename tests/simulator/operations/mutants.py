"""Mutants: deliberate bugs that only a run with operators can show.

Each takes a pytest MonkeyPatch, and limits the run to the scenario that shows its bug, so that a
few seeds are enough. Each returns the text with which the violation must begin.
"""

from meshmq_mesh.ingress import Ingress
from meshmq_node.federation import retirement_reports
from meshmq_node.federation.exporter import Exporter
from meshmq_node.statemachine.apply import (
    import_commands,
    late_commands,
    outbox_commands,
    retirement_commands,
)
from meshmq_node.statemachine.state import State
from tests.simulator.faults import Faults
from tests.simulator.operations import scenarios


def _run_only(patch, scenario, partition_s=5, remade="nothing"):
    """Run only this scenario, without the other faults, which would get in its way."""
    patch.setattr(Faults, "inject", lambda faults: None)
    patch.setattr(scenarios, "SCENARIOS", {scenario: 1})
    patch.setattr(scenarios, "SCENARIO_COUNTS", [1])
    patch.setattr(scenarios, "LAST_RESTORE_CHANCE", 0)
    patch.setattr(scenarios, "PARTITIONS_S", [partition_s])
    patch.setattr(scenarios, "REMADE", [remade])


def _never(*arguments):
    return False


def ignoring_a_deadline(patch):
    _run_only(patch, "late_commands", partition_s=12.5)
    patch.setattr(late_commands, "is_past_deadline", _never)
    return "deadline:"


def destroying_an_object_that_was_made_again(patch):
    _run_only(patch, "late_commands", remade="queue")
    patch.setattr(late_commands, "names_replaced_object", _never)
    return "late command:"


def letting_a_late_batch_into_a_namesake(patch):
    _run_only(patch, "late_commands", remade="tenant")
    patch.setattr(late_commands, "is_for_earlier_tenant", _never)
    return "namesake:", "late command:"


def replacing_a_newer_value(patch):
    _run_only(patch, "late_commands")
    patch.setattr(late_commands, "would_replace_newer_value", _never)
    return "late value:"


def taking_a_deposed_leaders_interest(patch):
    _run_only(patch, "late_interest")
    patch.setattr(late_commands, "is_of_other_term", _never)
    return "interest:"


def auditing_only_while_the_caller_waits(patch):
    """Write the audit entry only as the caller is answered, so that a delayed change has none."""
    _run_only(patch, "late_commands")
    audit = late_commands.audit

    def audit_if_prompt(state, guard):
        if state.asked is None or state.now_ms - state.asked[1] <= late_commands.LATE_MS:
            audit(state, guard)

    patch.setattr(late_commands, "audit", audit_if_prompt)
    return "audit:"


def repeating_epochs_after_a_second_restore(patch):
    """Epochs advance after a restore, but by a rule that gives the same result each time."""
    _run_only(patch, "restore_twice")
    advance = State.advance_epochs
    patch.setattr(State, "advance_epochs", lambda state, wall_ms: advance(state, 0))
    return "epochs:"


def giving_a_namesake_the_old_backlog(patch):
    _run_only(patch, "remade_tenant")
    patch.setattr(import_commands, "is_for_deleted_tenant", _never)
    return "namesake:"


def counting_missed_only_when_a_message_comes(patch):
    _run_only(patch, "remade_tenant")
    patch.setattr(scenarios, "LAST_RESTORE_CHANCE", 1)
    patch.setattr(Exporter, "take_gap_report", lambda *arguments: None)
    return "no progress within 40 s: missed:"


def destroying_what_an_outbox_may_not_send(patch):
    _run_only(patch, "emptied_outbox")
    patch.setattr(outbox_commands, "_dead_letters", lambda *arguments, **options: ())
    return "loss:"


def linking_a_restored_site_at_once(patch):
    _run_only(patch, "restore_twice")
    opened = Ingress.open
    patch.setattr(
        Ingress, "open", lambda ingress, incarnation, _: opened(ingress, incarnation, False)
    )
    return "isolation:"


def retiring_before_the_others_have_drained(patch):
    _run_only(patch, "retirement")
    for module in retirement_commands, retirement_reports:
        patch.setattr(module, "may_finish", lambda state, retirement: not retirement.is_drained)
    return "retirement:"


MUTANTS = [
    retiring_before_the_others_have_drained,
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
