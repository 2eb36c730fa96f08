"""The chart, on the cluster that kubectl points at: make test-k8s."""

import json
import os
import secrets
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import CHART, run, say, until

from meshmq_node.transport.tls.authority import Authority

pytestmark = pytest.mark.timeout(3600)

SCRAPE = """
from urllib.request import Request, urlopen
login = {"Authorization": "Bearer " + open("/etc/meshmq/site/metrics-token").read()}
print(urlopen(Request("http://localhost:8080/metrics", headers=login)).read().decode())
"""


class Site:
    def __init__(self, name, image):
        self.name, self.namespace = name, f"meshmq-test-{name}-{secrets.token_hex(3)}"
        self.host = f"{name}.{self.namespace}.svc.cluster.local"
        repository, tag = image.split(":")
        self.values = {
            "replicas": 1,
            "image": {"repository": repository, "tag": tag},
            "storage": {"size": "5Gi"},
            "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        }

    def kubectl(self, *words, **options):
        return run("kubectl", "--namespace", self.namespace, *words, **options)

    def helm(self, *words, **options):
        return run("helm", "--namespace", self.namespace, *words, **options)

    def install(self, check=True, **values):
        self.values |= values
        words = "upgrade", "--install", self.name, CHART, "--values", "-"
        return self.helm(*words, given=json.dumps(self.values), check=check)

    def deploy(self, **values):
        self.install(**values)
        self.settle()

    def add_secret(self, name, data):
        words = (f"--from-literal={key}={text}" for key, text in data.items())
        self.kubectl("create", "secret", "generic", name, *words)

    def get(self, path):
        url = "https://localhost:8080" if "tls" in self.values else "http://localhost:8080"
        script = "import json, meshmq_node.tools.api_client as a\n"
        script += f"print(json.dumps(a.Api({url!r}).get({path!r})))"
        return json.loads(self.kubectl("exec", f"{self.name}-0", "--", "python", "-c", script))

    def nodes(self):
        site = self.get("/api/v1/site")
        assert not site["stale"]
        return {node["name"]: node for node in site["nodes"]}

    def pods(self):
        found = self.kubectl("get", "pods", "-l", "app.kubernetes.io/component=node", "-o", "json")
        return {each["metadata"]["uid"] for each in json.loads(found)["items"]}

    def settle(self):
        """Wait until exactly the wanted nodes run and vote."""
        count = self.values["replicas"]
        self.kubectl("rollout", "status", f"statefulset/{self.name}", "--timeout=300s")

        def is_whole():
            states = [node["voter"] and node["reachable"] for node in self.nodes().values()]
            return states == [True] * count and len(self.pods()) == count

        until(is_whole)


@pytest.fixture(scope="module")
def loaded(image):
    if loader := os.environ.get("IMAGE_LOADER"):
        run(*shlex.split(loader), image)
    return image


@pytest.fixture
def new_site(loaded, request):
    sites, failures = [], request.session.testsfailed

    def make(name):
        sites.append(site := Site(name, loaded))
        run("kubectl", "create", "namespace", site.namespace)
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        run("kubectl", "label", "namespace", site.namespace, restricted)
        return site

    yield make
    for site in sites:
        if request.session.testsfailed > failures:
            print(site.kubectl("get", "pods,pvc", check=False))
            print(site.kubectl("events", "--types=Warning", check=False))
            logs = "logs", "-l", "app.kubernetes.io/name=meshmq", "--prefix", "--tail=12"
            print(site.kubectl(*logs, check=False))
        run("kubectl", "delete", "namespace", site.namespace, "--wait=false")


def link(eu, us, folder, secret=None):
    """Each gets a site secret of its own, unless one is given for both."""
    authority, password = Authority.create(folder), secrets.token_hex(16)
    link_secret = secrets.token_hex(16)
    for site in (eu, us):
        within = f"{site.namespace}.svc.cluster.local"
        hosts = [f"*.{site.name}-nodes.{within}", site.host, f"{site.name}-link-0.{within}"]
        authority.issue(site.name, [*hosts, "localhost"])
        files = {"tls.crt": f"{site.name}.crt", "tls.key": f"{site.name}.key", "ca.crt": "ca.crt"}
        site.add_secret("tls", {key: (folder / name).read_text() for key, name in files.items()})
        own = secret or secrets.token_hex(16)
        site.add_secret("site", {"secret": own, "admin-password": password})
        site.add_secret("links", {"link-secret": link_secret})
        site.values |= {"existingSecret": "site", "tls": {"existingSecret": "tls", "clients": True}}
        site.values["links"] = {"existingSecret": "links"}
    us.values["links"]["service"] = {"enabled": True, "type": "ClusterIP"}
    eu.values["links"]["to"] = {"us": [f"us-link-0.{us.namespace}.svc.cluster.local"]}


def start_drill(eu, us):
    """Run the drill in a pod like that of `helm test`, since the Services are internal."""
    hooks = us.helm("get", "hooks", us.name).split("\n---\n")
    (manifest,) = (each for each in hooks if "\nkind: Pod\n" in each)
    pod = json.loads(us.kubectl("create", "--dry-run=client", "-o=json", "-f-", given=manifest))
    pod["metadata"]["name"] = "drill"
    command = ["meshmq", "drill", "--json", "--seconds=2000"]
    command += [f"--url=meshmqs://{site.host}" for site in (eu, us)]
    pod["spec"]["containers"][0] |= {"command": command, "resources": {}}
    us.kubectl("create", "-f-", given=json.dumps(pod))
    until(lambda: "Cause faults now" in us.kubectl("logs", "drill"), 90)


def finish_drill(us):
    assert us.kubectl("get", "pod/drill", "-o=jsonpath={.status.phase}") == "Running"
    us.kubectl("exec", "drill", "--", "sh", "-c", "kill -INT 1")
    until(lambda: "terminated" in us.kubectl("get", "pod/drill", "-o=json"), 300)
    (report,) = (line for line in us.kubectl("logs", "drill").splitlines() if '"passed"' in line)
    return json.loads(report)


def test_two_linked_sites_lose_nothing_to_scaling_deleting_and_upgrading(new_site, tmp_path):
    eu, us = new_site("eu"), new_site("us")
    link(eu, us, tmp_path)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Site.deploy, (eu, us)))
    start_drill(eu, us)
    say("eu and us are linked, and the drill is running")
    eu.deploy(replicas=3)
    say("scaled eu from one node to three")
    (leader,) = (name for name, node in until(eu.nodes).items() if node["leader"])
    eu.kubectl("delete", "pod", leader)
    eu.settle()
    say(f"deleted the leader's pod, {leader}")
    old_id = until(eu.nodes)["eu-0"]["id"]
    eu.kubectl("delete", "pvc/data-eu-0", "pod/eu-0", "--wait=false")
    until(lambda: eu.nodes()["eu-0"]["id"] != old_id)
    eu.settle()
    say("deleted the founder, eu-0, with its volume")
    old_pods = eu.pods()
    eu.deploy(env={"MESHMQ_HEARTBEAT_TIMEOUT": 15})
    assert not old_pods & eu.pods()
    say("replaced every pod in a rolling upgrade")
    eu.deploy(replicas=1)
    say("scaled eu back to one node")
    report = finish_drill(us)
    say(json.dumps(report | {"timeline": len(report["timeline"])}))
    assert report["passed"] and report["accepted"] and not report["lost"]
    eu.deploy(replicas=3)
    say("scaled eu to three again, on the volumes of the removed nodes")


def test_the_defaults_found_a_site_whose_secrets_survive_an_upgrade(new_site):
    site = new_site("solo")
    assert 'no Secret "absent"' in site.install(check=False, existingSecret="absent")
    queues = {"orders": {"subscriptions": ["orders/>"], "max_bytes": 400_000_000}}
    site.deploy(existingSecret="", replicas=3, definitions={"queues": queues})
    assert site.get("/api/v1/queues/orders")["max_bytes"] == 400_000_000
    held = "get", "secret/solo-secrets", "secret/solo-tls", "-o=jsonpath={.items[*].data}"
    before = site.kubectl(*held)
    site.deploy(networkPolicy={"enabled": True}, definitions={})
    assert "admin-password" in before and site.kubectl(*held) == before
    scrape = site.kubectl("exec", "solo-0", "--", "python", "-c", SCRAPE)
    assert 'meshmq_voters{node="solo-0",site="solo"} 3.0' in scrape
    assert "Succeeded" in site.helm("test", site.name)
    say("three nodes founded a site from the defaults, kept their secrets, and passed helm test")


def test_a_standby_release_takes_over_and_the_fenced_one_returns(new_site, tmp_path):
    eu, far = new_site("eu"), new_site("eu-dr")
    link(eu, far, tmp_path, secret=secrets.token_hex(16))
    exposed = {"existingSecret": "links", "service": {"enabled": True, "type": "ClusterIP"}}
    at_eu, at_far = (f"{each.name}-link-0.{each.namespace}.svc.cluster.local" for each in (eu, far))

    def command(site, *words, url="localhost"):
        pod = f"{site.name}-0"
        return site.kubectl("exec", pod, "--", "meshmq", *words, "--url", f"meshmqs://{url}")

    def is_following():
        return far.get("/api/v1/standby")["state"] == "following"

    eu.deploy(links=exposed, definitions={"queues": {"orders": {"subscriptions": ["orders/>"]}}})
    far.install(site="eu", links=exposed, standby={"enabled": True, "peers": [at_eu]})
    until(is_following)
    command(eu, "publish", "orders/1", "kept")
    eu.kubectl("scale", "statefulset/eu", "--replicas=0")
    until(lambda: not eu.pods())
    command(far, "standby", "promote", "--force", "--yes")
    pods = far.pods()
    far.deploy(standby={"enabled": False, "peers": [at_eu]})
    assert far.pods() == pods
    say("eu was stopped, and its standby was promoted by force")
    eu.kubectl("scale", "statefulset/eu", "--replicas=1")
    until(lambda: "Its pod idles" in eu.kubectl("logs", "eu-0"))
    assert "Salvaged 0 messages" in command(eu, "standby", "salvage", url=far.host)
    say("eu came back, was fenced, and was salvaged in its idle pod")
    eu.install(site="eu", standby={"enabled": True, "peers": [at_far]})
    eu.kubectl("delete", "pod", "eu-0")
    until(is_following)
    command(far, "standby", "promote")
    assert "kept" in command(eu, "consume", "orders", "--count=1")
    assert eu.get("/api/v1/standby")["primary"] == ["eu-0"]
    say("eu returned as the standby, and was promoted")
