"""Blocking handles for queues, topic endpoints, exchanges and the replay log."""

from meshmq.client import exchanges, management
from meshmq.sync.runner import Wrapper, blocking, iterating


class _Consumable(Wrapper[management.Consumable]):
    create = blocking(management.Consumable.create)
    update = blocking(management.Consumable.update)
    describe = blocking(management.Consumable.describe)
    delete = blocking(management.Consumable.delete)
    pause = blocking(management.Consumable.pause)
    resume = blocking(management.Consumable.resume)
    purge = blocking(management.Consumable.purge)
    replay = blocking(management.Consumable.replay)
    cancel_replay = blocking(management.Consumable.cancel_replay)

    @property
    def name(self) -> str:
        return self._inner.name


class TopicEndpoint(_Consumable):
    """A queue with one `subscription`, which its consumer may choose."""


class Queue(_Consumable):
    """A handle for managing one queue. Get one from `Client.queue`."""

    browse = iterating(management.Queue.browse)
    bindings = blocking(management.Queue.bindings)
    get_message = blocking(management.Queue.get_message)
    delete_message = blocking(management.Queue.delete_message)
    copy_message = blocking(management.Queue.copy_message)
    move_message = blocking(management.Queue.move_message)
    move_all = blocking(management.Queue.move_all)
    send_back = blocking(management.Queue.send_back)
    send_back_all = blocking(management.Queue.send_back_all)


class Exchange(Wrapper[exchanges.Exchange]):
    """A handle for managing one exchange. Get one from `Client.exchange`."""

    create = blocking(exchanges.Exchange.create)
    update = blocking(exchanges.Exchange.update)
    describe = blocking(exchanges.Exchange.describe)
    delete = blocking(exchanges.Exchange.delete)
    bind = blocking(exchanges.Exchange.bind)
    unbind = blocking(exchanges.Exchange.unbind)
    bindings = blocking(exchanges.Exchange.bindings)

    @property
    def name(self) -> str:
        return self._inner.name


class ReplayLog(Wrapper[management.ReplayLog]):
    """The tenant's log of past messages."""

    create = blocking(management.ReplayLog.create)
    describe = blocking(management.ReplayLog.describe)
    delete = blocking(management.ReplayLog.delete)
    browse = iterating(management.ReplayLog.browse)
    trim = blocking(management.ReplayLog.trim)
