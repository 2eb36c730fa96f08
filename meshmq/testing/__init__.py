"""Throwaway brokers for your own tests. Start with `running_site`, or see docs/testing.md."""

from meshmq.testing.broker import Broker
from meshmq.testing.processes import running_site

__all__ = ["Broker", "running_site"]
