"""Prometheus can parse all that the dashboard asks of it: make lint-deploy."""

import json

from commands import ROOT, run


def test_every_query_is_valid(tmp_path):
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    (file := tmp_path / "rules.yaml").write_text(
        json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    assert queries and f"{len(queries)} rules found" in run("promtool", "check", "rules", file)
