"""How the benchmarks compare figures with their targets, and plot them."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import plot, report
from benchmarks.results import Figure
from benchmarks.table import ROWS

pytestmark = pytest.mark.pure


def ratios(row, values, *forms):
    """Give the row one result for each form of MeshMQ, and then for each of its peers."""
    ours = [SimpleNamespace(name=form, form=form) for form in forms]
    peers = {each: SimpleNamespace(name=each.peer.title) for each in row.targets}
    metric, names = row.metrics[0], [each.name for each in (*ours, *peers.values())]
    results = {name: [{metric.field: value}] for name, value in zip(names, values, strict=True)}
    figures = row.figures(metric, results, ours, peers)
    return [(each.against, each.value, each.target) for each in figures if each.against]


def test_each_form_is_held_to_its_own_target_and_a_shorter_time_is_better() -> None:
    both = ratios(ROWS["best-direct"], [8, 3, 4, 1], "compiled", "pure")
    assert both == [("NATS", 2, (">=", 1)), ("Mosquitto", 3, (">=", 2))]
    assert ratios(ROWS["best-direct"], [3, 4, 1], "pure")[0] == ("NATS", 0.75, None)
    assert ratios(ROWS["pause"], [50, 200], "pure") == [("RabbitMQ", 4, (">=", 1))]


def test_the_plot_draws_a_ratio_on_its_side_of_one() -> None:
    row = {"name": "<a>", "against": "NATS", "target": [">=", 1], "heading": "Events"}
    figures = [row | {"value": 0.5, "met": False}, row | {"value": 2, "met": True}]
    picture = ElementTree.fromstring(plot.draw(figures, "meshmq"))
    _, worse, better = picture.findall("{*}rect")
    assert worse.get("width") == better.get("width")
    assert float(worse.get("x")) + float(worse.get("width")) == float(better.get("x"))
    assert [each.text for each in picture.findall("{*}text")].count("Events") == 1


def test_the_table_sets_each_peer_beside_us_and_says_when_the_generator_was_the_limit(capsys):
    row, ours = ROWS["latency"], SimpleNamespace(name="MeshMQ", form="compiled")
    peers = {each: SimpleNamespace(name=each.peer.title) for each in row.targets}
    results = {
        name: [{"p50_us": time, "p99_us": time, "generator_cpu": busy}]
        for name, time, busy in [("MeshMQ", 4e3, 0.2), ("RabbitMQ", 6e3, 0), ("JetStream", 1e3, 1)]
    }
    figures = [each for one in row.metrics for each in row.figures(one, results, [ours], peers)]
    assert [each.is_missed for each in figures] == [True, False, False, False]
    report.show([("latency", each) for each in figures])
    rabbit, jetstream = (" ".join(x.split()) for x in capsys.readouterr().out.splitlines()[3:5])
    assert rabbit.endswith("p50 4 ms RabbitMQ: 6 ms 1.50 x >= 2 MISSED")
    assert jetstream.endswith("JetStream: 1 ms 0.25 x the generator was the limit for JetStream")


def test_a_figure_is_judged_only_by_its_target() -> None:
    assert Figure("pause", 500, "ms", ("<", 500)).is_missed
    assert not Figure("ratio", 1, "x", (">=", 1)).is_missed
    assert not Figure("rate", 0).is_missed
