"""Collects the samples of one scrape. Importing this module loads prometheus-client."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from meshmq_node.base.counters import BOUNDS_S, Durations

Rows = Iterable[tuple[dict[str, str], float]]


class MetricsCollector:
    def __init__(self, **labels: str) -> None:
        """The labels are added to every sample."""
        self._labels = labels
        self._metrics: list[Metric] = []

    def gauge(self, name: str, help_text: str, value: float | Rows) -> None:
        self._add(Metric(f"meshmq_{name}", help_text, "gauge"), "", value)

    def counter(self, name: str, help_text: str, value: float | Rows) -> None:
        self._add(Metric(f"meshmq_{name}", help_text, "counter"), "_total", value)

    def histogram(self, name: str, help_text: str, durations: Durations) -> None:
        metric = Metric(f"meshmq_{name}", help_text, "histogram")
        totals = list(accumulate(durations.counts))
        bounds = ({"le": bound} for bound in (*map(str, BOUNDS_S), "+Inf"))
        self._add(metric, "_bucket", zip(bounds, totals, strict=True))
        metric.add_sample(f"{metric.name}_count", self._labels, totals[-1])
        metric.add_sample(f"{metric.name}_sum", self._labels, durations.total_s)

    def add_process(self) -> None:
        for metric in ProcessCollector(registry=None).collect():
            metric.samples = [each._replace(labels=self._labels) for each in metric.samples]
            self._metrics.append(metric)

    def collect(self) -> list[Metric]:
        return self._metrics

    def text(self) -> bytes:
        return generate_latest(self)

    def _add(self, metric: Metric, suffix: str, value: float | Rows) -> None:
        for labels, number in [({}, value)] if isinstance(value, int | float) else value:
            metric.add_sample(metric.name + suffix, self._labels | labels, float(number))
        self._metrics.append(metric)
