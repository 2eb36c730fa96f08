"""What the chart renders and refuses, with no cluster: make lint-deploy."""

import json
import sys

import pytest
import yaml
from commands import CHART, run

import meshmq
from meshmq_mesh.generations import Generation
from meshmq_node.cluster import data_folder, identity

LINKED = {"tls": {"existingSecret": "tls"}, "links": {"existingSecret": "links"}}
EXPOSED = LINKED["links"] | {"service": {"enabled": True}}
STANDBY = {
    "site": "europe",
    "existingSecret": "site",
    "tls": {"existingSecret": "tls"},
    "standby": {"enabled": True, "peers": ["far-0.example.com", "far-1.example.com:7000"]},
}
ROLLOUT = (CHART / "files" / "rollout.py").read_text()


def render(values, check=True):
    words = "helm", "template", "eu", CHART, "--namespace", "meshmq", "-f", "-"
    return run(*words, given=json.dumps(values), check=check)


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
    assert (kinds.count("Service"), kinds.count("Job")) == (5, 3)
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


@pytest.mark.parametrize(
    ("values", "is_given"),
    [({}, True), ({"resources": None}, False), ({"env": {"MESHMQ_MEMORY_BUDGET": "1GB"}}, False)],
)
def test_a_node_is_told_its_memory_limit_unless_it_has_none_or_has_a_budget(values, is_given):
    assert ("resource: limits.memory" in render(values)) is is_given


@pytest.mark.parametrize(("limit", "budget"), [("2148", "1074MB"), ("200", "128MB"), ("", "")])
def test_the_budget_is_half_of_the_memory_limit(tmp_path, limit, budget):
    script = (CHART / "files" / "start.sh").read_text().replace("/var/lib/meshmq", str(tmp_path))
    prelude = f"MEMORY_LIMIT_MB={limit}; meshmq() {{ printenv MESHMQ_MEMORY_BUDGET || true; }}\n"
    assert run("sh", "-c", prelude + script).strip() == budget


def test_scaling_changes_no_pod():
    (one,), (five,) = (of_kind("StatefulSet", LINKED | {"replicas": count}) for count in (1, 5))
    assert one["spec"]["template"] == five["spec"]["template"]


def test_a_standby_dials_the_other_region_and_waits_only_for_its_own_pods():
    (container,) = of_kind("StatefulSet", STANDBY)[0]["spec"]["template"]["spec"]["containers"]
    settings = {each["name"]: each.get("value") for each in container["env"]}
    assert settings["MESHMQ_SITE"] == "europe"
    assert settings["MESHMQ_PEER"] == "$(MESHMQ_PEER),far-0.example.com,far-1.example.com:7000"
    (own,), (usual,) = of_kind("ConfigMap", STANDBY), of_kind("ConfigMap", {})
    assert own["data"] == usual["data"] | {"MESHMQ_STANDBY": "true"}


def test_a_change_of_role_changes_no_pod():
    promoted = STANDBY | {"standby": STANDBY["standby"] | {"enabled": False}}
    assert of_kind("StatefulSet", promoted) == of_kind("StatefulSet", STANDBY)
    assert "MESHMQ_STANDBY" not in render(promoted)


def test_the_reused_values_of_a_chart_that_had_no_standby_render():
    assert of_kind("StatefulSet", {"standby": None}) == of_kind("StatefulSet", {})


@pytest.mark.parametrize("is_fenced", [False, True])
def test_a_pod_whose_node_fails_idles_only_if_it_is_fenced(tmp_path, is_fenced):
    node = identity.Identity("id", "eu-0", "eu", version=2)
    if is_fenced:
        node.fenced_by = Generation(("first", "second"), 2)
    with data_folder.hold(tmp_path / "data") as disk:
        identity.save(disk, node)
    script = (CHART / "files" / "start.sh").read_text().replace("/var/lib/meshmq", str(tmp_path))
    prelude = f"""
        meshmq() {{ return 1; }}; sleep() {{ :; }}; python() {{ {sys.executable} "$@"; }}
        trap 'echo status $?' EXIT
    """
    output = run("sh", "-c", prelude + script, check=False)
    assert ("This node is fenced" in output, "status 1" in output) == (is_fenced, not is_fenced)


def test_upgrades_and_rollbacks_first_check_every_pod_that_stays():
    jobs = {job["metadata"]["name"]: job for job in of_kind("Job", {"replicas": 5})}
    check, shrink = (jobs[name]["metadata"]["annotations"] for name in ("eu-check", "eu-shrink"))
    assert check["helm.sh/hook"] == "pre-upgrade,pre-rollback"
    assert int(check["helm.sh/hook-weight"]) < int(shrink.get("helm.sh/hook-weight", 0))
    (container,) = jobs["eu-check"]["spec"]["template"]["spec"]["containers"]
    pods = [f"eu-{number}.eu-nodes.meshmq.svc.cluster.local" for number in range(5)]
    assert container["command"] == ["python", "-c", ROLLOUT, "check", "60", *pods]


def test_a_pod_waits_for_the_others_and_still_has_time_to_stop():
    pod = of_kind("StatefulSet", {})[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    *program, seconds, listing = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == ["python", "-c", ROLLOUT, "hold"]
    assert pod["terminationGracePeriodSeconds"] >= int(seconds) + 30
    folder, key = listing.rsplit("/", 1)
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == folder)
    (volume,) = (each for each in pod["volumes"] if each["name"] == mount["name"])
    (peers,) = of_kind("ConfigMap", {})
    assert peers["metadata"]["name"] == volume["configMap"]["name"]
    (own,) = (each["value"] for each in container["env"] if each["name"] == "MESHMQ_ADVERTISE")
    names = [own.replace("$(MESHMQ_NAME)", f"eu-{number}") for number in range(3)]
    assert peers["data"][key].split(",") == names


def test_the_fields_that_an_installed_release_cannot_change_are_as_they_were_released():
    spec = of_kind("StatefulSet", {})[0]["spec"]
    labels = {"name": "meshmq", "instance": "eu", "component": "node"}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "50Gi"}}}
    mutable = {"replicas", "template", "updateStrategy", "minReadySeconds"}
    assert {name: value for name, value in spec.items() if name not in mutable} == {
        "serviceName": "eu-nodes",
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {f"app.kubernetes.io/{key}": labels[key] for key in labels}},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }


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
        (STANDBY | {"standby": {"enabled": True}}, "standby.peers"),
        (STANDBY | {"standby": {"peers": ["a,b"]}}, 'standby.peers has "a,b"'),
        (STANDBY | {"replicas": 5}, "1 or 3 nodes"),
        (STANDBY | {"site": ""}, "the same site"),
        (STANDBY | {"existingSecret": ""}, "Set existingSecret"),
        (STANDBY | {"tls": {}}, "tls.existingSecret"),
    ],
)
def test_bad_values_are_refused_with_the_reason(values, reason):
    output = render(values, check=False)
    assert output.startswith("Error") and reason in output
