"""A management request as its caller knows it, and what it may therefore do."""

from dataclasses import dataclass

from meshmq_node.statemachine import commands
from meshmq_node.statemachine.rules.commands import DeletePart, PutPart
from meshmq_node.statemachine.settings import QueueSettings

TIME_OUT_MS = 10_000
SLACK_MS = 500  # A node can only estimate the log's time.
# A node whose log answers within this time counts as prompt. Such a node applies the request to the
# objects that it then has, since it may have been a moment behind what the caller saw at another
# node.
PROMPT_MS = 1000
STARTING_MS = 3000  # A node that has just started has seen nothing, and gets this long to catch up.


@dataclass(eq=False)
class Request:
    name: str  # The name is also the action of the request's audit entry.
    command: object
    asked_at: float
    change: object  # The node's ChangeRequest, which has the deadline that the caller is told.
    seen_by: float  # The caller cannot have meant any object that was made after this time.
    sent_ms: int = 0  # In the log's time.
    sent_at: float = 0  # In the true time.

    def __str__(self):
        return f"{self.name} ({type(self.command).__name__}, asked at {self.asked_at:.3f})"

    @property
    def changes(self):
        is_bundle = isinstance(self.command, commands.Apply | commands.Noted)
        return self.command.changes if is_bundle else [self.command]

    def objection(self, before, time_ms, now):
        """Say why the request may not take effect at this time on the view `before`, if so."""
        if self.change.deadline_ms is None:
            return f"deadline: {self} has none"
        is_late = is_overdue(time_ms - self.sent_ms, now - self.sent_at)
        if is_late or time_ms > self.change.deadline_ms:
            return f"deadline: {self} took effect {time_ms - self.sent_ms} ms later"
        for change in self.changes:
            keys = {("tenant", tenant_of(subject(change))), subject(change)}
            for key in sorted(keys - _declared_as_it_is(change, before)):
                if before.born.get(key, 0) > self.seen_by:
                    return f"late command: {self} hit {key}, made at {before.born[key]:.3f}"
        return None


def _declared_as_it_is(change, before):
    """A declaration of what is there already changes nothing, whoever made that."""
    if (found := before.objects.get(subject(change))) is None:
        return set()
    match change:
        case commands.PutQueue():
            declared = change.changes.applied_to(QueueSettings() if change.replace else found[1])
        case commands.PutTenant() | commands.PutReplayLog():
            declared = change.settings
        case _:
            return set()
    return {subject(change)} if declared == found[1] else set()


def is_overdue(log_delay_ms, true_delay_s):
    """The log's time outruns the true time only when a wrong clock makes it jump.

    Such a jump holds nothing up, so it does not count as a delay.
    """
    return min(log_delay_ms, true_delay_s * 1000) > PROMPT_MS + TIME_OUT_MS + SLACK_MS


def subject(change):
    """The definition that a command is about."""
    match change:
        case commands.PutTenant() | commands.DeleteTenant():
            return "tenant", change.name
        case commands.PutQueue() | commands.DeleteQueue():
            return "queue", change.tenant, change.name
        case commands.PutReplayLog() | commands.TrimReplayLog():
            return "log", change.tenant
        case commands.PutUser():
            return "user", change.tenant, change.name
        case commands.PutProfile():
            return "profile", change.tenant, change.name
        case PutPart():
            return change.part.KIND, change.tenant, change.name
        case DeletePart():
            return change.kind, change.tenant, change.name
        case commands.PutLink():
            return "link", change.name
        case commands.PutPolicy():
            return ("policy",)
        case commands.ForgetSite():
            return "site", change.site
        case commands.Resume():
            return ("isolation",)
        case commands.SetRetiring():
            return ("retirement",)
    return "queue", change.tenant, change.queue


def tenant_of(key):
    return None if key[0] in ("link", "policy", "site", "isolation", "retirement") else key[1]


def may_redefine(change, key):
    if isinstance(change, commands.PutTenant):  # A new tenant comes with its dead-message queue.
        return key == subject(change) or (key[:2] == ("queue", change.name) and key[2][0] == "#")
    if isinstance(change, commands.DeleteTenant):
        return tenant_of(key) == change.name
    return key == subject(change)


def may_destroy(change, tenant, queue, sequence):
    match change:
        case commands.DeleteTenant():
            return change.name == tenant
        case commands.DeleteQueue() | commands.Purge() | commands.StartReplay():
            return subject(change) == ("queue", tenant, queue)
        case commands.Remove():
            return (change.tenant, change.queue, change.sequence) == (tenant, queue, sequence)
    return False


def may_move_out(change, tenant, site):
    is_move = isinstance(change, commands.MoveBacklog)
    return is_move and subject(change) == ("queue", tenant, f"#OUTBOX/{site}")


def may_discard(change, tenant):
    """Whether the change may destroy what a tenant's outboxes hold."""
    return isinstance(change, commands.DeleteTenant) and change.name == tenant
