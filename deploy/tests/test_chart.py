"""What the chart renders and refuses, with no cluster: make lint-deploy."""

import json

import pytest
import yaml
from commands import CHART, run

import meshmq

LINKED = {"tls": {"existingSecret": "tls"}, "links": {"existingSecret": "links"}}
EXPOSED = LINKED["links"] | {"service": {"enabled": True}}


def render(values, check=True):
    return run("helm", "template", "eu", CHART, "-f", "-", given=json.dumps(values), check=check)


def of_kind(kind, values):
    return [each for each in yaml.safe_load_all(render(values)) if each and each["kind"] == kind]


def linked_to(*addresses):
    return LINKED | {"links": LINKED["links"] | {"to": {"us": addresses}}}


def test_every_option_renders():
    values = linked_to("us-0.example.com", "[2001:db8::1]:7000")
    values["links"] |= EXPOSED
    values["networkPolicy"] = {"enabled": True, "linksFrom": [{"namespaceSelector": {}}]}
    values["serviceMonitor"] = {"enabled": True}
    values |= {"definitions": {"queues": {"a": {}}}, "env": {"MESHMQ_MAX_BODY_BYTES": 20_000_000}}
    kinds = [each["kind"] for each in yaml.safe_load_all(render(values)) if each]
    assert {"NetworkPolicy", "ServiceMonitor", "PodDisruptionBudget"} <= set(kinds)
    assert (kinds.count("Service"), kinds.count("Job")) == (5, 2)
    (container,) = of_kind("StatefulSet", values)[0]["spec"]["template"]["spec"]["containers"]
    settings = {each["name"]: each.get("value") for each in container["env"]}
    assert settings["MESHMQ_LINK"] == "us-0.example.com,[2001:db8::1]:7000"
    assert settings["MESHMQ_MAX_BODY_BYTES"] == "20000000"
    assert container["image"] == f"meshmq:{meshmq.__version__}"
    assert container["livenessProbe"]["httpGet"]["path"] == "/healthz"


def test_prometheus_is_given_the_token_that_the_nodes_read_and_no_password():
    values = {"existingSecret": "mine", "serviceMonitor": {"enabled": True}}
    (monitor,) = of_kind("ServiceMonitor", values)
    credentials = {"name": "mine", "key": "metrics-token"}
    assert monitor["spec"]["endpoints"] == [
        {"port": "http", "authorization": {"credentials": credentials}}
    ]
    assert "/etc/meshmq/site/metrics-token" in render(values)
    assert "metrics-token" not in render({"existingSecret": "mine"})


def test_scaling_changes_no_pod():
    (one,), (five,) = (of_kind("StatefulSet", LINKED | {"replicas": count}) for count in (1, 5))
    assert one["spec"]["template"] == five["spec"]["template"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"replicas": 2}, "1, 3, 5"),
        ({"replica": 3}, "replica"),
        ({"links": {"to": {"us": ["us"]}}}, "links.existingSecret"),
        ({"links": {"existingSecret": "links", "to": {"us": ["us"]}}}, "tls.existingSecret"),
        (LINKED | {"links": EXPOSED, "networkPolicy": {"enabled": True}}, "linksFrom"),
        (linked_to("https://us"), "HOST or HOST:PORT"),
        (linked_to("us:65536"), "HOST or HOST:PORT"),
        (linked_to("us1,us2"), "HOST or HOST:PORT"),
    ],
)
def test_bad_values_are_refused_with_the_reason(values, reason):
    output = render(values, check=False)
    assert output.startswith("Error") and reason in output
