"""What an operator does with the old nodes' folders: salvage each, and let it join again."""

from meshmq.errors import Problem, Refused
from meshmq_consensus import hard_state
from meshmq_consensus.records import Damaged
from meshmq_node.cluster import identity
from meshmq_node.cluster.recovery import salvage
from meshmq_node.statemachine.effects import Salvaged
from tests.simulator.events import Violation
from tests.simulator.world import DEADLINE_S

_ATTEMPTS_MAX = 40
_ANSWER_S_MAX = 3


def salvage_all(world, site, hosts):
    """The hosts must have been stopped. Folders come in any order, and some of them twice."""
    random = world.events.random
    folders = [(host, old) for host in hosts if (old := _examine(world, host)) is not None]
    random.shuffle(folders)
    world.checks.has_begun_salvage, world.checks.has_salvaged_longest_first = True, False
    if random.random() < 0.5:
        folders.sort(key=lambda each: each[1].store.log.last, reverse=True)
        world.checks.has_salvaged_longest_first = True
    for host, old in folders + folders[: random.randint(0, 1)]:
        world.checks.salvaging(old.store.log)
        if not any(_try_salvage(world, site, old) for _ in range(_ATTEMPTS_MAX)):
            raise Violation(f"no progress: {host}'s folder cannot be salvaged")
        salvage.finish(old)
        world.events.note("folders salvaged", host)


def empty_folder(host, random):
    """Do as a salvaged node does at its next start. Any other folder is simply emptied."""
    me = identity.read(host.disk) if identity.is_used(host.disk) else None
    host.wipe()
    if me is not None and me.is_salvaged:
        hard_state.create(host.disk, hard_state.HardState())
        identity.save(host.disk, me.successor(random.randbytes(8).hex()))


def _examine(world, host):
    host.disk.capacity = 2**40
    try:
        return salvage.examine(host.disk, _quietly)
    except Damaged:
        if host not in world.checks.may_be_damaged:
            raise
    except Refused as refusal:
        if refusal.code != "nothing-to-salvage":
            raise
    return None


def _try_salvage(world, site, old):
    """Run the command once, through any node. Return whether it finished."""
    events, random = world.events, world.events.random

    def ready_hosts():
        return [each for each in site.hosts if each.is_up and each.core.status.is_ready]

    events.run_until(lambda: None if ready_hosts() else "no node can take a salvage", DEADLINE_S)
    host = random.choice(ready_hosts())
    salvager = salvage.Salvager(old, salvage.describe(host.core.state, site.name), _quietly)
    salvage.fence(old, salvager.live)
    commands, results, life = list(salvager.commands()), [], host.life
    for command in commands:
        host.now(life, host.feed, host.core.batcher.submit, command, results.append)
    if len(commands) > 1 and random.random() < 0.2:
        world.faults.strike_soon(site.counted or [host])
    deadline = events.now + _ANSWER_S_MAX
    while len(results) < len(commands) and host.life == life and events.now < deadline:
        events.run_for(0.05)
    problems = [each.problem if isinstance(each, Salvaged) else each for each in results]
    return len(results) == len(commands) and not any(isinstance(e, Problem) for e in problems)


def _quietly(*progress):
    pass
